"""What a device computes natively. Every op asks here, so that none lands on torch's slow fallbacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

import torch

from loratune.system.hardware import cpu_flags


@dataclass(frozen=True)
class Support:
    bf16: bool
    fp16: bool
    int8: bool
    # The size of a weight tile or logits tile: small enough for a CPU's cache, large enough to fill a GPU.
    tile_elements: int
    cuda: bool = False  # operands need the shapes and layouts of CUDA's libraries
    capability: tuple[int, int] | None = None  # a card's, which says what kernels it can run
    fp8: bool = False
    bf16_block_rows: int | None = None  # the most rows in one bf16 product, where a limit makes it faster

    def product_dtype(self, dtype: torch.dtype) -> torch.dtype:
        native = {torch.bfloat16: self.bf16, torch.float16: self.fp16}.get(dtype, True)
        return dtype if native else torch.float32


def cuda_support(capability: tuple[int, int]) -> Support:
    return Support(
        bf16=capability >= (8, 0),
        fp16=True,
        int8=capability >= (7, 5),
        fp8=capability >= (8, 9),
        tile_elements=2**26,
        cuda=True,
        capability=capability,
    )


@cache
def cpu_support() -> Support:
    # Without VNNI, oneDNN's int8 product saturates silently.
    flags = cpu_flags() if torch.backends.cpu.get_cpu_capability() == "AVX512" else frozenset()
    return Support(
        bf16="avx512_bf16" in flags,
        fp16=False,
        int8="avx512_vnni" in flags,
        tile_elements=2**22,
        bf16_block_rows=None if "amx_bf16" in flags else 512,  # AMX has other kernels, on which blocks are untried
    )


_assumed: ContextVar[Support | None] = ContextVar("assumed_support", default=None)


@cache
def _detected(device: torch.device) -> Support:
    return cuda_support(torch.cuda.get_device_capability(device)) if device.type == "cuda" else cpu_support()


def support(device: torch.device) -> Support:
    """What `device` computes natively, or what `assuming` has said it does."""
    return _assumed.get() or _detected(device)


def product_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which to multiply `tensor`: its own, or fp32 where the device would emulate that."""
    return support(tensor.device).product_dtype(tensor.dtype)


@contextmanager
def assuming(other: Support) -> Iterator[None]:
    """Take another device's routes, to trace its memory or to test them."""
    token = _assumed.set(other)
    try:
        yield
    finally:
        _assumed.reset(token)
