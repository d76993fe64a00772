"""The FP8 quantizer. The products are int8's kernels, which take either kind of code."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from loratune.kernels.cuda.int8 import scaled_product, scaled_transposed_product
from loratune.kernels.cuda.launch import dense_rows, launch
from loratune.kernels.matrices.fp8 import E4M3, LARGEST

_LARGEST = tl.constexpr(LARGEST)


@triton.jit
def _to_e4m3(values):
    """Rounds to the nearest code, with ties to even. Triton's own conversion does so only on some cards."""
    sizes = tl.abs(values)
    bits = sizes.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)  # the exponents' biases differ by 120
    # The last place of 2**14 is worth the smallest code, so the addition does the rounding.
    subnormal = (sizes + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = values.to(tl.int32, bitcast=True) >> 24 & 128
    return (tl.where(sizes < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def _scaled(row, column_scales, columns, width, SCALED: tl.constexpr):
    values = tl.load(row + columns, mask=columns < width, other=0.0).to(tl.float32)
    if SCALED:
        values *= tl.load(column_scales + columns, mask=columns < width, other=0.0)
    return values


@triton.jit
def _quantize(x, column_scales, codes, scales, x_stride, width, SCALED: tl.constexpr, CHUNK: tl.constexpr):
    """A row a program, in two passes: the second finds the row in cache."""
    token = tl.program_id(0).to(tl.int64)
    row = x + token * x_stride
    top = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, width, CHUNK):
        values = _scaled(row, column_scales, start + tl.arange(0, CHUNK), width, SCALED)
        # A maximum ignores NaN, and fp16's loss scaling must see it.
        top = tl.maximum(top, tl.where(values == values, tl.abs(values), float("inf")))
    scale = tl.div_rn(tl.maximum(tl.max(top), 1e-30), _LARGEST)
    tl.store(scales + token, scale)
    for start in range(0, width, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        # An exact division, since 16-bit values often fall on ties.
        values = tl.div_rn(_scaled(row, column_scales, columns, width, SCALED), scale)
        tl.store(codes + token * width + columns, _to_e4m3(values), mask=columns < width)


def quantize_fp8(x: Tensor, column_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    x = dense_rows(x)
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty(len(x), dtype=torch.float32)
    is_scaled = column_scales is not None
    arguments = x, column_scales if is_scaled else scales, codes, scales, x.stride(0), x.shape[1]
    launch(_quantize, len(x), *arguments, SCALED=is_scaled, CHUNK=2048)
    return codes.view(E4M3), scales


fp8_product = scaled_product
fp8_transposed_product = scaled_transposed_product
