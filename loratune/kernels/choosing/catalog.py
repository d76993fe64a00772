"""Every device kernel, and where it can run."""

import importlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from loratune.kernels.matrices.formats import kind_and_group

_TURING = (7, 5)
_AMPERE = (8, 0)
_ADA = (8, 9)
_CARD_NAMES = {_TURING: "a Turing", _AMPERE: "an Ampere", _ADA: "an Ada"}


@dataclass(frozen=True)
class Kernel:
    """It stands in for the op `name` in `module`, and has that name in the file of the same name in `kernels/cuda/`."""

    name: str
    module: str
    maker: str = "Triton"
    oldest_card: tuple[int, int] = _TURING  # its compute capability
    formats: tuple[str, ...] = ()  # the only kinds of frozen matrix that call it
    gradients: int = 0  # how many of its first arguments get gradients, which are checked too
    timed: bool = True  # it has to beat the torch route
    package: str | None = None  # an optional one that has the kernel, by the name that imports it

    @property
    def is_installed(self) -> bool:
        return self.package is None or find_spec(self.package) is not None

    def torch_route(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(f"loratune.kernels.{self.module}"), self.name).__wrapped__

    def device_code(self) -> Callable[..., Any]:
        """Imported late, since Triton may be absent."""
        file = self.module.rpartition(".")[2]
        return getattr(importlib.import_module(f"loratune.kernels.cuda.{file}"), self.name)

    def lacks(self, capability: tuple[int, int], dtype: torch.dtype) -> str | None:
        """What it needs that this card and dtype are not."""
        if capability < self.oldest_card:
            return f"{_CARD_NAMES[self.oldest_card]} card or newer"
        return "bf16 or fp16" if dtype == torch.float32 else None


INT8_OPS = ("quantize_rotated", "scaled_product", "quantize_scaled", "scaled_transposed_product")
FP8_PRODUCTS = ("fp8_product", "fp8_transposed_product")
GROUPED_OPS = ("sort_into_groups", "grouped_product", "grouped_outer_product")
_PUBLISHED = ("e4m3", "mxfp4", "nvfp4", "int4")
_BY_GROUP = ("fp8", *_PUBLISHED)
KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("packed_attention", "attention", "varlen", _AMPERE, gradients=3),
        Kernel("norm_forward", "norm"),
        Kernel("norm_backward", "norm"),
        Kernel("turn", "rope"),
        Kernel("gate_forward", "gate"),
        Kernel("gate_backward", "gate"),
        Kernel("fold_tile", "logprobs"),
        # It is the same product as torch's. What it saves is the launches that follow.
        Kernel("fp32_product", "low_rank", "cuBLAS", timed=False),
        # What they save is a launch for each expert, and the host's wait for the experts' row counts.
        *(Kernel(name, "grouped", oldest_card=_AMPERE, timed=False) for name in GROUPED_OPS),
        Kernel("packed_product", "grouped", oldest_card=_AMPERE, formats=("nf4", "fp4", *_BY_GROUP), timed=False),
        Kernel("unpack", "matrices.low_bit", formats=_BY_GROUP),
        Kernel("few_row_product", "matrices.low_bit", oldest_card=_AMPERE, formats=_PUBLISHED),
        *(Kernel(name, "matrices.int8", oldest_card=_AMPERE, formats=("int8",)) for name in INT8_OPS),
        Kernel("quantize_fp8", "matrices.fp8", oldest_card=_ADA, formats=("fp8",)),
        *(Kernel(name, "matrices.fp8", oldest_card=_ADA, formats=("fp8",)) for name in FP8_PRODUCTS),
        Kernel("causal_convolution", "hybrid.convolution", "causal-conv1d", gradients=1, package="causal_conv1d"),
        Kernel("gated_delta_rule", "hybrid.delta_rule", "flash-linear-attention", gradients=5, package="fla"),
    )
}


def kernels_for(quantization: str, mixer_ops: Collection[str] = ()) -> list[Kernel]:
    """Those that a run calls. Optional packages' are slow to check, so they count only among a model's `mixer_ops`."""
    kind, _ = kind_and_group(quantization)
    ours = [kernel for kernel in KERNELS.values() if not kernel.package]
    optional = [KERNELS[name] for name in mixer_ops if KERNELS[name].is_installed]
    return [kernel for kernel in ours if not kernel.formats or kind in kernel.formats] + optional
