"""What is being planned, and one way of doing a step's work."""

import math
from dataclasses import dataclass

from loratune.model.decoding.cache_size import cache_bytes
from loratune.model.spec import ModelSpec
from loratune.plan.devices import Devices
from loratune.plan.inputs import DataShape, ModelSize, Split
from loratune.plan.trace import Activations


@dataclass(frozen=True)
class Problem:
    spec: ModelSpec
    size: ModelSize
    data: DataShape
    devices: Devices
    layer_names: list[str]

    def cache_bytes(self, layers: int | None = None) -> int:
        """The keys and values that sampling one group keeps, with its logits, in this many layers or in all."""
        rollouts = self.data.rollouts
        if rollouts is None:
            return 0
        sizes = rollouts.longest_prompt, rollouts.new_tokens, rollouts.group_size
        whole = cache_bytes(self.spec, *sizes, on_cpu=self.devices.on_cpu)
        return whole if layers is None else whole * layers // max(1, len(self.size.layers))


@dataclass(frozen=True)
class Work:
    split: Split
    slice_tokens: int | None  # recomputed layers, or at least their MLPs, run on this many tokens at a time
    activations: Activations  # of the largest micro-batch
    recomputed: int = 0  # the first layers
    keeps_attention: bool = False
    spills: bool = False  # recomputed layers' inputs wait off the device. Offload with replay decides that for itself
    cards: int = 1  # that offload deals the layers out to

    @property
    def pieces(self) -> int:
        """How many the mean micro-batch runs in."""
        return math.ceil(self.split.mean_tokens / self.slice_tokens) if self.slice_tokens else 1

    @property
    def peak_activations(self) -> int:
        """On a device that runs every layer."""
        return self.activations.peak(self.recomputed, self.keeps_attention, self.spills)
