"""What the loop asks of an objective, and what it hands to one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from loratune.data.store import StoredSequence
from loratune.model.batch import Batch

# Extras that the loop fills in, with a number for each sequence.
REFERENCE = "reference"  # its log-probability under the model as the run began, if the objective needs that
DESIRABLE = "desirable"  # 1 or 0, if the rows are labelled so
REWARD = "reward"  # if its reply was sampled. NaN if no function scored it


@dataclass(frozen=True)
class Step:
    """The examples of one optimizer step, or of one round of an evaluation."""

    examples: list[list[StoredSequence]]  # each is a list of sequences, which a micro-batch never splits
    # By name, a number or an array for each sequence in turn. A micro-batch gets its own, joined, as `batch.extra`.
    extras: dict[str, Sequence[float] | Sequence[np.ndarray] | np.ndarray] = field(default_factory=dict)
    left_out: list[StoredSequence] = field(default_factory=list)  # they count, but have no gradient and are not run
    metrics: dict[str, float] = field(default_factory=dict)  # those that are known before the model runs
    temperature: float = 1.0  # at which the replies were sampled, and so at which their log-probabilities are taken

    @property
    def sequences(self) -> list[StoredSequence]:
        return [sequence for example in self.examples for sequence in example]


@dataclass(frozen=True)
class Loss:
    """Sums over one micro-batch, as tensors of no dimension. A step adds them up and divides by its normalizer."""

    total: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)  # by the names in the objective's `metric_names`


class Model(Protocol):
    """The model in training, as far as an objective may use it before a step."""

    def logprobs(self, step: Step, reference: bool = False) -> list[np.ndarray]:
        """For each sequence, its target tokens' log-probabilities: now, or as the run began. Alike on every rank."""


class Objective(Protocol):
    """Turns per-token log-probabilities into a loss. It knows nothing of devices, ranks or micro-batch sizes.

    Subclass it, and write `loss`. The rest has defaults.
    """

    # This many consecutive sequences of the data form one example.
    sequences_per_example: int = 1
    # Whether `loss` reads `batch.extra(REFERENCE, ...)`. It is computed once for each example, and kept.
    needs_reference: bool = False
    # The keys of `Loss.metrics`.
    metric_names: tuple[str, ...] = ()

    def prepare(self, step: Step, model: Model) -> Step:
        """The place for what spans a whole step, which a micro-batch cannot know. Return it among the extras."""
        return step

    def normalizer(self, step: Step) -> float:
        """What the step's summed loss and metrics are divided by. By default, its number of examples."""
        return len(step.examples)

    def loss(self, logprobs: Tensor, batch: Batch) -> Loss:
        """One micro-batch's summed loss.

        `logprobs` is [target tokens] in fp32, sequence after sequence. `batch.target_counts` has how many each
        has, and `batch.sequence_sums` adds up each one's.
        Reading a value (`item`, `if tensor`) would make the host wait for the device.
        """

    def summary(self, means: dict[str, float]) -> dict[str, float]:
        """The metrics to report, from `Loss.metrics` summed over a step or an evaluation and normalized."""
        return means
