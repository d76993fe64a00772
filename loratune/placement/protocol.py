"""What the loop asks of a placement, and the loading that placements share."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from loratune.model.batch import Batch
from loratune.model.network import Network
from loratune.model.units import Unit
from loratune.model.weights import Weights
from loratune.terminal import progress


class Placement(Protocol):
    def load(self, model: Network, weights: Weights) -> None:
        """Fill the skeleton. Afterwards its own forward works too, for generation."""

    def forward_backward(self, batches: Sequence[Batch]) -> Tensor:
        """Add the step's gradient, summed over ranks, to the adapters'. Returns its loss, summed likewise."""

    def forward(self, batches: Sequence[Batch]) -> Tensor:
        """The loss alone."""

    def close(self) -> None:
        """Give back threads and files."""


def each_with_progress(units: Sequence[Unit], description: str = "Loading weights") -> Iterable[Unit]:
    with progress(description, sum(unit.nbytes for unit in units)) as advance:
        for unit in units:
            yield unit
            advance(unit.nbytes)


def load_resident(unit: Unit, weights: Weights, device: torch.device) -> None:
    weights.load_small(unit, device)
    unit.bind(weights.read_unit(unit, device=device).to(device))


def load_whole(model: Network, weights: Weights, device: torch.device) -> None:
    for unit in each_with_progress([*model.outer_units, *model.layer_units]):
        load_resident(unit, weights, device)


def backward(loss: Tensor) -> Tensor:
    if loss.requires_grad:  # not so if a micro-batch met only frozen experts
        loss.backward()
    return loss.detach()


def total(losses: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(losses)).sum()
