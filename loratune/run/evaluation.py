"""The loss on a set of examples, each counted once."""

import math

import numpy as np

from loratune.data import Examples
from loratune.placement import Group
from loratune.run.job import Caller, Job, Loaded, loaded


def mean_loss(model: Loaded, examples: Examples) -> float:
    # In steps of the training's size, which the plan has room for.
    size, total = model.network.blueprint.config.batch_size, 0.0
    for start in range(0, len(examples), size):
        indices = list(range(start, min(start + size, len(examples))))
        total += float(model.placement.forward(model.batches(examples, indices, 1.0, None)))
    return total / int(examples.target_counts.sum(dtype=np.int64))


def losses(model: Loaded, examples: Examples, compare: bool) -> dict[str, float]:
    def both(prefix: str) -> dict[str, float]:
        loss = mean_loss(model, examples)
        return {f"{prefix}eval_loss": loss, f"{prefix}perplexity": math.exp(min(loss, 700))}

    results = both("")
    if compare:
        with model.network.without_adapters():
            results |= both("base_")
    return results


def evaluate_job(job: Job, group: Group, caller: Caller, compare: bool) -> dict[str, float]:
    assert job.evaluation is not None
    with loaded(job, group) as model:
        return losses(model, job.evaluation, compare)
