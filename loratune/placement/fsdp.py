"""Frozen weights sharded by decoder layer, on FSDP2. Adapters stay whole, and are summed once a step.

FSDP sees each block's matrices as one parameter: their bytes, viewed as fp32. So int8 and NF4 shard like anything
else. A 16-bit view would not do: on CUDA, FSDP's copy goes through fp32, which rewrites the bits of every NaN.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from loratune.model.batch import Batch
from loratune.model.network import Network
from loratune.placement.group import Group
from loratune.placement.protocol import LossFunction, Placement, backward, each_with_progress
from loratune.plan import Plan
from loratune.weights.blocks import WeightBlock
from loratune.weights.checkpoint import Weights

_SHARD_ALIGNMENT = 256


def _bind(block: WeightBlock, holder: nn.Module, name: str, *_: Any) -> None:
    # FSDP frees and refills the same storage, so these views are good again in backward.
    block.bind(getattr(holder, name).detach().view(torch.uint8))


class FSDP(Placement):
    def __init__(self, plan: Plan, group: Group) -> None:
        self._device = torch.device(plan.devices[group.local_rank])
        self._group = group

    def _attach(self, block: WeightBlock, weights: Weights, holder: nn.Module, name: str) -> None:
        """Make a block's bytes a parameter of `holder`, padded to shard evenly."""
        weights.load_small(block, self._device)
        size = block.nbytes + 1  # a block with no matrices still needs something to shard
        raw = torch.zeros(size + -size % (_SHARD_ALIGNMENT * self._group.size), dtype=torch.uint8)
        weights.read_block(block, raw, self._device)
        holder.register_parameter(name, nn.Parameter(raw.view(torch.float32), requires_grad=False))

    def load(self, model: Network, weights: Weights) -> None:
        mesh = init_device_mesh(self._device.type, (self._group.size,))

        def shard(module: nn.Module, reshard: bool) -> None:
            whole = {p for name, p in module.named_parameters() if not name.rpartition(".")[2].startswith("frozen_")}
            fully_shard(module, mesh=mesh, ignored_params=whole, reshard_after_forward=reshard)

        # Modules that several layers share belong to the rest, and must be real before any layer is sharded.
        for index, block in enumerate(model.outer_blocks):
            self._attach(block, weights, model, f"frozen_{index}")
            model.model.register_forward_pre_hook(partial(_bind, block, model, f"frozen_{index}"))
        for layer, block in zip(model.layers, each_with_progress(model.layer_blocks), strict=True):
            self._attach(block, weights, layer, "frozen_bytes")
            shard(layer, reshard=True)
            layer.register_forward_pre_hook(partial(_bind, block, layer, "frozen_bytes"))
        shard(model, reshard=False)
        register_fsdp_forward_method(model, "decode")
        register_fsdp_forward_method(model, "generate")
        self._model = model
        self._gradients = torch.empty(0)

    def _flat_gradients(self) -> Tensor:
        """One tensor of which every adapter's gradient is a view, so that one all-reduce sums them all."""
        if not len(self._gradients):
            adapters = self._model.adapters()
            self._gradients = torch.zeros(sum(p.numel() for p in adapters), device=self._device)
            for parameter, part in zip(adapters, self._gradients.split([p.numel() for p in adapters]), strict=True):
                parameter.grad = part.view_as(parameter)
        return self._gradients

    def forward_backward(self, batches: Sequence[Batch], loss: LossFunction) -> None:
        gradients = self._flat_gradients()
        for batch in batches:
            backward(loss(self._model(batch), batch))
        self._group.sum(gradients)

    @torch.no_grad()
    def logprobs(self, batches: Sequence[Batch]) -> list[Tensor]:
        return [self._model(batch) for batch in batches]
