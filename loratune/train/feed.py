"""From stored examples to a step that is ready for its objective."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from loratune.data import Examples, load_tokenizer
from loratune.model.batch import target_count
from loratune.objectives import Objective, Step
from loratune.objectives.protocol import DESIRABLE, REFERENCE
from loratune.placement.placed import PlacedModel
from loratune.train.batches import example_count, micro_batches, own_share, sequences_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Feed:
    """Serves one data set to one model. It is also the `Model` that the objective may ask before a step."""

    length_keys = "`max_length`"  # that make an example shorter

    def __init__(self, model: PlacedModel, objective: Objective, data: Examples) -> None:
        self.model = model
        self.objective = objective
        self.data = data
        self.count = example_count(data, objective)
        if objective.needs_reference and model.reference:
            model.reference.read()  # now, while its files are known to be the right ones
        # Each sequence's log-probability as the run began, and NaN until a step needs it. Checkpoints keep it.
        self.reference = np.full(len(data) if objective.needs_reference else 0, np.nan, dtype=np.float32)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The run's, for generating replies to the data. Without one the run was refused."""
        tokenizer = load_tokenizer(self.model.network.spec.config)
        assert tokenizer is not None
        return tokenizer

    def step(self, examples: Sequence[int], number: int = 0) -> Step:
        """These examples of the data, with all that the objective's loss will read. `number` is the step's."""
        places = sequences_of(examples, self.objective)
        step = self._read(places)
        if self.data.desirable is not None:
            step = replace(step, extras={DESIRABLE: self.data.desirable[places.ravel()]})
        if self.objective.needs_reference:
            step = replace(step, extras={**step.extras, REFERENCE: self._reference_of(places)})
        return self.objective.prepare(step, self)

    def lengths(self, examples: Sequence[int]) -> np.ndarray:
        """The most tokens that each of these examples has in a step."""
        return self.data.lengths[sequences_of(examples, self.objective)].sum(axis=1)

    def _read(self, places: np.ndarray) -> Step:
        return Step([[self.data[place] for place in example] for example in places.tolist()])

    def _reference_of(self, places: np.ndarray) -> np.ndarray:
        unknown = places[np.isnan(self.reference[places]).any(axis=1)]
        if len(unknown):
            logprobs = self.logprobs(self._read(unknown), reference=True)
            # Summed as a loss sums them, so that a model that has not moved gets rewards of exactly 0.
            self.reference[unknown.ravel()] = [torch.from_numpy(own).sum() for own in logprobs]
        return self.reference[places.ravel()]

    def logprobs(self, step: Step, reference: bool = False) -> list[np.ndarray]:
        """For each sequence, its target tokens' log-probabilities: now, or as the run began. Alike on every rank."""
        model = self.model
        batches = micro_batches(model, step)
        with model.as_it_began() if reference else nullcontext(), model.network.adapters_cast():
            results = model.placement.logprobs(batches)

        counts = [target_count(sequence) for sequence in step.sequences]
        whole = results[0].new_zeros(sum(counts))  # each rank fills in its own, and the sum has them all
        parts = whole.split(counts)
        for places, batch, logprobs in zip(own_share(model, step), batches, results, strict=True):
            if places:
                for place, own in zip(places, logprobs.split(batch.target_counts), strict=True):
                    parts[place].copy_(own)
        return [own.numpy() for own in model.group.sum(whole).cpu().split(counts)]
