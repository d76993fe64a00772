"""What a process is asked to do, and the loaded model that it does it on."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from loratune.data import Examples
from loratune.data.steps import split_step
from loratune.internals import empty_pinned_cache
from loratune.kernels.choice import compiling
from loratune.kernels.first_use import check_kernels
from loratune.model.adapters import initialize, load_adapter
from loratune.model.batch import Batch, pack
from loratune.model.blueprint import DTYPES, Blueprint, plain_skeleton
from loratune.model.network import Network
from loratune.model.weights import Weights
from loratune.placement import Group, Placement, make_placement
from loratune.plan import Plan
from loratune.run.memory import reusing_memory


@dataclass(frozen=True)
class Job:
    blueprint: Blueprint
    plan: Plan
    weight_files: list[Path]
    adapter: str | None = None  # the values to start from
    examples: Examples | None = None
    evaluation: Examples | None = None
    checkpoint: Path | None = None
    samples: list[int] = field(default_factory=list)  # examples whose replies the report shows


@dataclass(frozen=True)
class Caller:
    """The way back to the user's process, which may be this one."""

    record: Callable[[dict[str, Any]], None]
    wants_stop: Callable[[], int]  # a signal's number, or 0


class Loaded:
    def __init__(self, job: Job, group: Group) -> None:
        self.group, self.plan = group, job.plan
        self.network = Network(job.blueprint)
        self.placement: Placement = make_placement(job.plan, group)

    def follow(self, plan: Plan) -> None:
        self.plan = plan
        self.network.set_memory_limits(plan.recomputed_layers, plan.mlp_slice_tokens)

    def batches(
        self, examples: Examples, indices: list[int], weight: float, seed: tuple[int, ...] | None
    ) -> list[Batch]:
        """This rank's share of these examples."""
        budget = self.plan.micro_batch_tokens if self.network.shortcuts.packing else 1
        share = split_step(indices, examples.lengths, self.group.size, budget)[self.group.rank]
        # Under dropout each example draws its own masks, so their prefixes differ.
        one_prefix = self.network.shortcuts.shared_prefix and not (seed and self.network.lora.dropout)
        return [
            pack([examples[index] for index in group], weight, seed and (*seed, self.group.rank, number), one_prefix)
            for number, group in enumerate(share)
        ]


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


@contextmanager
def loaded(job: Job, group: Group) -> Iterator[Loaded]:
    """The model, placed and ready. Its memory is given back on the way out, whoever still holds a traceback."""
    plan, blueprint = job.plan, job.blueprint
    own = [plan.devices[group.local_rank]] if plan.in_lockstep else plan.devices
    with ExitStack() as stack:
        stack.enter_context(reusing_memory(plan))
        if own[0].startswith("cuda"):
            stack.enter_context(_on_card(own[0]))
        for device in map(torch.device, dict.fromkeys(own)):
            check_kernels(device, DTYPES[blueprint.dtype], blueprint.quantization)
        model = Loaded(job, group)
        stack.callback(_release, model)
        weights = Weights(job.weight_files, plain_skeleton(blueprint))
        model.placement.load(model.network, weights)
        model.follow(plan)
        initialize(model.network, weights)
        if job.adapter:
            load_adapter(model.network, job.adapter)
        stack.enter_context(compiling(plan.compiled))
        yield model


def _release(model: Loaded) -> None:
    model.placement.close()
    for unit in (*model.network.outer_units, *model.network.layer_units):
        unit.unbind()
    del unit, model.placement, model.network
    gc.collect()  # modules whose forward we replaced refer to themselves
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        empty_pinned_cache()
