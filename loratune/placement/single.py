"""The whole model on one device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loratune.model.batch import Batch
from loratune.model.network import Network
from loratune.model.weights import Weights
from loratune.placement.group import Group
from loratune.placement.protocol import Placement, backward, load_whole, total
from loratune.plan import Plan


class Single(Placement):
    def __init__(self, plan: Plan, group: Group) -> None:
        self._device = torch.device(plan.devices[0])

    def load(self, model: Network, weights: Weights) -> None:
        load_whole(model, weights, self._device)
        self._model = model

    def forward_backward(self, batches: Sequence[Batch]) -> Tensor:
        return total(backward(self._model(batch)) for batch in batches)

    @torch.no_grad()
    def forward(self, batches: Sequence[Batch]) -> Tensor:
        return total(self._model(batch) for batch in batches)
