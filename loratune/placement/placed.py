"""A network with its weights loaded and placed, from the first byte read until its memory is given back."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import torch

from loratune.errors import InputError
from loratune.kernels.choosing.choice import compiling
from loratune.kernels.choosing.first_use import check_kernels
from loratune.model.adapters import initialize, load_adapter
from loratune.model.adapters.reference import Reference
from loratune.model.network import Network
from loratune.model.spec import DTYPES, ModelSpec
from loratune.placement import Group, Placement, make_placement
from loratune.placement.memory import reusing_memory
from loratune.placement.storage.spilling import spilling_inputs
from loratune.plan import Plan
from loratune.system.internals import empty_pinned_cache
from loratune.system.links import LINK_REMEDY, broken_link
from loratune.weights.checkpoint import Weights


class PlacedModel:
    """One process's network, the placement that runs it, and the plan that both follow."""

    def __init__(self, spec: ModelSpec, plan: Plan, group: Group) -> None:
        self.group = group
        self.plan = plan
        self.network = Network(spec)
        self.placement: Placement = make_placement(plan, group)
        self.reference: Reference | None = None  # while the weights are loaded

    def follow(self, plan: Plan) -> None:
        """Take up this plan's limits on activation memory. The placement stays."""
        self.plan = plan
        self.network.set_memory_limits(plan.recomputed_layers, plan.mlp_slice_tokens, plan.keeps_attention)

    def as_it_began(self) -> AbstractContextManager[None]:
        """A context in which the network computes what it did at the start of its run."""
        assert self.reference is not None
        return self.reference.in_place_of_the_model()

    def release(self) -> None:
        self.placement.close()
        for block in (*self.network.outer_blocks, *self.network.layer_blocks):
            block.unbind()
        del block, self.placement, self.network
        self.reference = None
        gc.collect()  # modules whose forward we replaced refer to themselves
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            empty_pinned_cache()


@contextmanager
def _on_card(device: str) -> Iterator[None]:
    """Libraries use the current card unasked. cuDNN's attention, an H100's default, is built anew for each length."""
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with torch.cuda.device(device):
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)


def _check_links(devices: list[str]) -> None:
    fault = broken_link(devices)
    if fault:
        raise InputError(f"This run passes tensors between cards, and {fault}. {LINK_REMEDY}")


@contextmanager
def placed(
    spec: ModelSpec, plan: Plan, weight_files: list[Path], adapter: str | None, first_adapter: str | None, group: Group
) -> Iterator[PlacedModel]:
    """The model, ready to run. Its memory is given back on the way out, whoever still holds a traceback.

    `adapter` gives the values to load, and `first_adapter` those that their run started from.
    """
    own_devices = [plan.devices[group.local_rank]] if plan.in_lockstep else plan.devices
    with ExitStack() as stack:
        stack.enter_context(reusing_memory(plan))
        if own_devices[0].startswith("cuda"):
            stack.enter_context(_on_card(own_devices[0]))
        _check_links(own_devices)

        model = PlacedModel(spec, plan, group)
        stack.callback(model.release)
        for device in dict.fromkeys(own_devices):
            check_kernels(torch.device(device), DTYPES[spec.dtype], spec.quantization, model.network.mixer_ops)

        weights = Weights(weight_files, model.network.layout)
        stack.enter_context(spilling_inputs(model.network, plan, own_devices, weights))
        model.placement.load(model.network, weights)
        model.follow(plan)
        initialize(model.network, weights)
        if adapter:
            load_adapter(model.network, adapter)
        model.reference = Reference(model.network, weights, first_adapter)
        stack.enter_context(compiling(plan.compiled))
        yield model
