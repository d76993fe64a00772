"""int8 quantizers and products, with the scales, the bias and the LoRA term applied in the same launch.

The products take FP8 codes too.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from loratune.kernels.cuda.launch import dense_rows, launch
from loratune.kernels.matrices.int8 import BLOCK, hadamard
from loratune.kernels.matrices.matrix import LowRank

_BLOCK = tl.constexpr(BLOCK)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# One tile serves every card: it takes 96 KB of the 99 KB of shared memory that an A40 or RTX 4090 has.
_WIDE = {"ROWS": 128, "COLUMNS": 256, "DEPTH": 64, "num_warps": 8, "num_stages": 3}
# FP8 takes registers for a second sum.
_SQUARE = _WIDE | {"COLUMNS": 128}
# For fp32 LoRA terms and for widths that 16 does not divide, which take more registers.
_SMALL = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 32, "num_warps": 8, "num_stages": 3}


@triton.jit
def _float_dot(left, right, total):
    if _INTERPRETED:  # the interpreter has no bf16 arithmetic
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit
def _transformed(row, factor, columns, width, ROTATE: tl.constexpr):
    """Some blocks of a row in fp32, times the Hadamard matrix or times the column scales."""
    values = tl.load(row + columns, mask=columns < width, other=0.0)
    if ROTATE:
        within = tl.arange(0, _BLOCK)
        return _float_dot(values, tl.load(factor + within[:, None] * _BLOCK + within[None, :]), None)
    else:
        return values.to(tl.float32) * tl.load(factor + columns, mask=columns < width, other=0.0)


@triton.jit
def _quantize(x, factor, codes, scales, x_stride, width, padded, ROTATE: tl.constexpr, BLOCKS: tl.constexpr):
    """A row a program, in two passes: the second finds the row in cache."""
    token = tl.program_id(0).to(tl.int64)
    row = x + token * x_stride
    chunk = tl.arange(0, BLOCKS)[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    top = tl.zeros((BLOCKS, _BLOCK), tl.float32)
    for start in range(0, padded, BLOCKS * _BLOCK):
        values = _transformed(row, factor, start + chunk, width, ROTATE)
        # A maximum ignores NaN, and fp16's loss scaling must see it.
        top = tl.maximum(top, tl.where(values == values, tl.abs(values), float("inf")))
    scale = tl.maximum(tl.max(top), 1e-30) / 127
    tl.store(scales + token, scale)
    inverse = 1 / scale
    for start in range(0, padded, BLOCKS * _BLOCK):
        rounded = tl.floor(_transformed(row, factor, start + chunk, width, ROTATE) * inverse + 0.5)
        tl.store(codes + token * padded + start + chunk, rounded.to(tl.int8), mask=start + chunk < padded)


@triton.jit
def _tile_of_codes(
    left, right, right_stride, tokens, width, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """This program's tile of left @ right.T in fp32, with its row numbers and first column."""
    # Programs sweep bands 8 tiles high, column by column, so that those running together share operands in L2.
    per_band = 8 * tl.cdiv(width, COLUMNS)
    band = tl.program_id(0) // per_band
    place = tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(tokens, ROWS) - band * 8, 8)
    rows = (band * 8 + place % height) * ROWS + tl.arange(0, ROWS)
    first_column = place // height * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    inner = tl.arange(0, DEPTH)
    # Past an edge the last row is read again, and its results are never stored.
    left += tl.minimum(rows, tokens - 1).to(tl.int64)[:, None] * depth + inner[None, :]
    right += tl.minimum(columns, width - 1).to(tl.int64)[None, :] * right_stride + inner[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.int32 if left.dtype.element_ty == tl.int8 else tl.float32)
    for first in range(0, depth, 2 * DEPTH):
        # Two products a turn. With one, Triton 3.9 prefetches int8 operands a byte to a register, and spills.
        for half in tl.static_range(2):
            start = first + half * DEPTH
            ours = tl.load(left + start, mask=inner[None, :] < depth - start, other=0.0)
            theirs = tl.load(right + start, mask=inner[:, None] < depth - start, other=0.0)
            # Hopper sums FP8 products in about 14 bits, so each tile's sum is added to the total in fp32.
            total = tl.dot(ours, theirs, total, max_num_imprecise_acc=DEPTH, out_dtype=total.dtype)
    return total.to(tl.float32), rows, first_column


@triton.jit(do_not_specialize=["tokens", "bias", "bias_width", "low", "low_stride", "up", "rank"])
def _forward(
    codes, scales, weight, weight_scales, out, bias, low, up,
    weight_stride, tokens, width, depth, bias_width, low_stride, rank,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, rows, first_column = _tile_of_codes(codes, weight, weight_stride, tokens, width, depth, ROWS, COLUMNS, DEPTH)
    columns = first_column + tl.arange(0, COLUMNS)
    tile *= tl.load(scales + rows, mask=rows < tokens, other=0.0)[:, None]
    tile *= tl.load(weight_scales + columns, mask=columns < width, other=0.0)[None, :]
    tile += tl.load(bias + columns, mask=columns < bias_width, other=0.0).to(tl.float32)[None, :]
    in_rows = rows[:, None] < tokens
    in_columns = columns[None, :] < width
    long_rows = rows.to(tl.int64)[:, None]
    for start in tl.range(0, rank, 16, num_stages=1):
        ranks = start + tl.arange(0, 16)
        ours = tl.load(low + long_rows * low_stride + ranks[None, :], in_rows & (ranks[None, :] < rank), other=0.0)
        theirs = tl.load(up + columns[None, :] * rank + ranks[:, None], in_columns & (ranks[:, None] < rank), other=0.0)
        tile = _float_dot(ours, theirs, tile)
    tl.store(out + long_rows * width + columns[None, :], tile.to(out.dtype.element_ty), mask=in_rows & in_columns)


@triton.jit(do_not_specialize=["tokens", "added_rows"])
def _backward(
    codes, scales, weight, out, out_stride, tokens, width, depth, added_rows,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, rows, first_column = _tile_of_codes(codes, weight, depth, tokens, width, depth, ROWS, COLUMNS, DEPTH)
    tile *= tl.load(scales + rows, mask=rows < tokens, other=0.0)[:, None]
    out += rows.to(tl.int64)[:, None] * out_stride
    # Half at a time: the registers cannot hold a whole tile and what it is added to.
    halves = tl.split(tl.permute(tl.reshape(tile, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
    for half in tl.static_range(2):
        columns = first_column + half * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        inside = (rows[:, None] < tokens) & (columns < width)
        before = tl.load(out + columns, mask=inside & (rows[:, None] < added_rows), other=0.0)
        tl.store(out + columns, (before + halves[half]).to(out.dtype.element_ty), mask=inside)


@triton.jit
def _transpose(source, target, source_stride, height, width, SIDE: tl.constexpr):
    across = tl.cdiv(width, SIDE)
    rows = (tl.program_id(0) // across * SIDE + tl.arange(0, SIDE))[:, None]
    columns = (tl.program_id(0) % across * SIDE + tl.arange(0, SIDE))[None, :]
    inside = (rows < height) & (columns < width)
    values = tl.load(source + rows.to(tl.int64) * source_stride + columns, mask=inside)
    tl.store(target + columns.to(tl.int64) * height + rows, values, mask=inside)


def _quantized(x: Tensor, factor: Tensor, padded: int, rotate: bool) -> tuple[Tensor, Tensor]:
    x = dense_rows(x)
    codes = x.new_empty(len(x), padded, dtype=torch.int8)
    scales = x.new_empty(len(x), dtype=torch.float32)
    launch(_quantize, len(x), x, factor, codes, scales, x.stride(0), x.shape[1], padded, ROTATE=rotate, BLOCKS=32)
    return codes, scales


def quantize_rotated(x: Tensor) -> tuple[Tensor, Tensor]:
    return _quantized(x, hadamard(x), x.shape[1] + -x.shape[1] % BLOCK, rotate=True)


def quantize_scaled(grad: Tensor, column_scales: Tensor) -> tuple[Tensor, Tensor]:
    return _quantized(grad, column_scales, grad.shape[1], rotate=False)


def _launch_product(kernel: Any, out: Tensor, wide: bool, codes: Tensor, *args: Any) -> Tensor:
    large = _WIDE if codes.dtype == torch.int8 else _SQUARE
    tile = large if wide else _SMALL
    programs = triton.cdiv(out.shape[0], tile["ROWS"]) * triton.cdiv(out.shape[1], tile["COLUMNS"])
    launch(kernel, programs, codes, *args, **tile)
    return out


def scaled_product(
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    low_rank: LowRank | None,
    dtype: torch.dtype,
) -> Tensor:
    tokens = len(codes)
    width, depth = weight.shape
    out = codes.new_empty(tokens, width, dtype=dtype)
    # An absent term has size 0 and `out` for a pointer, so that one compiled kernel serves every projection.
    bias_width = 0 if bias is None else width
    bias = out if bias is None else bias.to(dtype)
    low = up = out
    rank = 0
    if low_rank:
        low = dense_rows(low_rank[0])  # [tokens, rank]
        up = low_rank[1].T.contiguous()  # [width, rank]
        rank = low.shape[1]
    pointers = codes.contiguous(), scales, weight, weight_scales, out, bias, low, up
    sizes = weight.stride(0), tokens, width, depth, bias_width, low.stride(0), rank
    return _launch_product(_forward, out, width % 16 == 0 and dtype != torch.float32, *pointers, *sizes)


def scaled_transposed_product(
    codes: Tensor, scales: Tensor, weight: Tensor, total: Tensor | None, dtype: torch.dtype = torch.float32
) -> Tensor:
    tokens = len(codes)
    depth, width = weight.shape
    # 8-bit tensor cores want the contracted dimension contiguous on both sides. The copy lives for this call only.
    turned = weight.new_empty(width, depth)
    programs = triton.cdiv(depth, 128) * triton.cdiv(width, 128)
    launch(_transpose, programs, weight, turned, weight.stride(0), depth, width, SIDE=128, num_warps=8)
    out = scales.new_empty(tokens, width, dtype=dtype) if total is None else total
    arguments = codes.contiguous(), scales, turned, out, out.stride(0), tokens, width, depth
    return _launch_product(_backward, out, depth % 16 == 0, *arguments, 0 if total is None else tokens)
