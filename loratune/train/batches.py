"""From a step's examples to this rank's micro-batches, and from their losses back to the step's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from loratune.data import Examples
from loratune.data.steps import split_step
from loratune.model.batch import Batch, pack, pad
from loratune.objectives import Objective, Step
from loratune.placement.placed import PlacedModel


def example_count(data: Examples, objective: Objective) -> int:
    """How many examples the data's sequences make."""
    return len(data) // objective.sequences_per_example


def sequences_of(examples: Sequence[int], objective: Objective) -> np.ndarray:
    """Where these examples' sequences are in the data: [examples, sequences_per_example]."""
    count = objective.sequences_per_example
    return np.asarray(examples, dtype=np.int64)[:, None] * count + np.arange(count)


def wanted_sequences(data: Examples) -> list[int]:
    """Those whose replies the model should learn to give: all of them, or the chosen or desirable ones."""
    if data.desirable is not None:
        return np.flatnonzero(data.desirable).tolist()
    return list(range(0, len(data), data.sequences_per_example))


def own_share(model: PlacedModel, step: Step) -> list[list[int]]:
    """This rank's micro-batches, each as places in `step.sequences`. An example's sequences stay together."""
    shortcuts = model.network.shortcuts
    # Such a model is refused pairs, and a sampled reply's loss needs none of the others.
    examples = [[sequence] for sequence in step.sequences] if shortcuts.one_at_a_time else step.examples
    places = []
    start = 0
    for example in examples:
        places.append(range(start, start + len(example)))
        start += len(example)

    lengths = []
    for example in examples:
        own = [len(sequence.input_ids) for sequence in example]
        lengths.append(len(own) * max(own) if shortcuts.pads else sum(own))
    budget = 1 if shortcuts.one_at_a_time else model.plan.micro_batch_tokens
    shares = split_step(list(range(len(lengths))), lengths, model.group.size, budget, shortcuts.pads)
    return [[place for example in members for place in places[example]] for members in shares[model.group.rank]]


def _joined(values: Sequence[float] | Sequence[np.ndarray] | np.ndarray, places: list[int]) -> Tensor:
    parts = [np.atleast_1d(values[place]) for place in places]
    return torch.from_numpy(np.concatenate(parts, dtype=np.float32))


def micro_batches(model: PlacedModel, step: Step, dropout_seed: tuple[int, ...] | None = None) -> list[Batch]:
    """This rank's share of a step, packed or padded."""
    network = model.network
    # Under dropout each sequence draws its own masks, so their prefixes differ.
    drops = dropout_seed is not None and network.lora.dropout > 0
    share_prefix = network.shortcuts.shared_prefix and not drops

    sequences = step.sequences
    batches = []
    for number, places in enumerate(own_share(model, step)):
        seed = None if dropout_seed is None else (*dropout_seed, model.group.rank, number)
        members = [sequences[place] for place in places]
        batch = pad(members, seed) if network.shortcuts.pads else pack(members, seed, share_prefix)
        extras = {name: _joined(values, places) for name, values in step.extras.items() if places}
        batches.append(replace(batch, extras=extras, temperature=step.temperature))
    return batches


class LossSums:
    """Runs the objective on each micro-batch, and adds up the loss and the metrics without waiting for the device."""

    def __init__(self, model: PlacedModel, objective: Objective) -> None:
        self._model = model
        self._objective = objective
        self._sums: list[Tensor] = []

    def add(self, logprobs: Tensor, batch: Batch) -> Tensor:
        """Returns the micro-batch's summed loss."""
        names = self._objective.metric_names
        if not batch.target_counts:  # it only keeps this rank in step with the others
            self._sums.append(logprobs.new_zeros(1 + len(names)))
            return logprobs.sum() * 0
        loss = self._objective.loss(logprobs, batch)
        values = [loss.total, *(loss.metrics[name] for name in names)]
        self._sums.append(torch.stack([value.detach().float() for value in values]))
        return loss.total

    def over_all_ranks(self) -> Tensor:
        """The loss, then each metric: [1 + metrics]."""
        if not self._sums:  # the objective left every example out, as it then did on every rank
            return torch.zeros(1 + len(self._objective.metric_names), device=self._model.network.device)
        return self._model.group.sum(torch.stack(self._sums).sum(dim=0))


def loss_and_metrics(objective: Objective, sums: Sequence[float], normalizer: float) -> tuple[float, dict[str, float]]:
    """What to report, from sums in the order of `LossSums`."""
    loss, *metrics = (value / normalizer for value in sums)
    return loss, objective.summary(dict(zip(objective.metric_names, metrics, strict=True)))
