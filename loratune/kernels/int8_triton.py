"""The ops of int8.py in Triton, under the same names and signatures.

Token counts are never specialized on, so a new packed length compiles nothing. Row numbers are 64-bit.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loratune.kernels.int8 import BLOCK, hadamard
from loratune.kernels.matrix import LowRank

_BLOCK = tl.constexpr(BLOCK)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Tile(NamedTuple):
    ROWS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int
    num_stages: int


def tile_for(capability: tuple[int, int]) -> Tile:
    """A100 and H100 have the shared memory for a deep tile. Other cards have 99 KB."""
    return Tile(128, 256, 128, 8, 3) if capability in ((8, 0), (9, 0)) else Tile(128, 128, 64, 4, 4)


@cache
def _tile(device: torch.device) -> Tile:
    return tile_for(torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0))


def _launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    if programs:
        with torch.cuda.device_of(args[0]):  # Triton launches on the current device's current stream
            kernel[(programs,)](*args, **constants)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


@triton.jit
def _float_dot(left, right, total):
    if _INTERPRETED:  # the interpreter has no bf16 arithmetic
        left, right = left.to(tl.float32), right.to(tl.float32)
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
def _integer_tile(
    left, right, right_stride, tokens, width, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """This program's tile of left @ right.T in fp32, with its row and column numbers."""
    # Programs sweep bands 8 tiles high, column by column, so that those running together share operands in L2.
    per_band = 8 * tl.cdiv(width, COLUMNS)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(tokens, ROWS) - band * 8, 8)
    rows = (band * 8 + place % height) * ROWS + tl.arange(0, ROWS)
    columns = place // height * COLUMNS + tl.arange(0, COLUMNS)
    inner = tl.arange(0, DEPTH)
    # Past an edge the last row is read again, and its results are never stored.
    left += tl.minimum(rows, tokens - 1).to(tl.int64)[:, None] * depth + inner[None, :]
    right += tl.minimum(columns, width - 1).to(tl.int64)[None, :] * right_stride + inner[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, depth, DEPTH):
        ours = tl.load(left + start, mask=inner[None, :] < depth - start, other=0)
        theirs = tl.load(right + start, mask=inner[:, None] < depth - start, other=0)
        total = tl.dot(ours, theirs, total, out_dtype=tl.int32)
    return total.to(tl.float32), rows, columns


@triton.jit(do_not_specialize=["tokens", "bias", "bias_width", "low", "low_stride", "up", "rank"])
def _forward(
    codes, scales, weight, weight_scales, out, bias, low, up,
    weight_stride, tokens, width, depth, bias_width, low_stride, rank,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, rows, columns = _integer_tile(codes, weight, weight_stride, tokens, width, depth, ROWS, COLUMNS, DEPTH)
    tile *= tl.load(scales + rows, mask=rows < tokens, other=0.0)[:, None]
    tile *= tl.load(weight_scales + columns, mask=columns < width, other=0.0)[None, :]
    tile += tl.load(bias + columns, mask=columns < bias_width, other=0.0).to(tl.float32)[None, :]
    in_rows, in_columns = rows[:, None] < tokens, columns[None, :] < width
    long_rows = rows.to(tl.int64)[:, None]
    for start in tl.range(0, rank, 16, num_stages=1):
        ranks = start + tl.arange(0, 16)
        ours = tl.load(low + long_rows * low_stride + ranks[None, :], in_rows & (ranks[None, :] < rank), other=0.0)
        theirs = tl.load(up + columns[None, :] * rank + ranks[:, None], in_columns & (ranks[:, None] < rank), other=0.0)
        tile = _float_dot(ours, theirs, tile)
    tl.store(out + long_rows * width + columns[None, :], tile.to(out.dtype.element_ty), mask=in_rows & in_columns)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    codes, scales, weight, out, out_stride, tokens, width, depth,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, rows, columns = _integer_tile(codes, weight, depth, tokens, width, depth, ROWS, COLUMNS, DEPTH)
    tile *= tl.load(scales + rows, mask=rows < tokens, other=0.0)[:, None]
    out += rows.to(tl.int64)[:, None] * out_stride + columns[None, :]
    inside = (rows[:, None] < tokens) & (columns[None, :] < width)
    if ADD:
        tile += tl.load(out, mask=inside, other=0.0)
    tl.store(out, tile, mask=inside)


@triton.jit
def _transpose(source, target, source_stride, height, width, SIDE: tl.constexpr):
    across = tl.cdiv(width, SIDE)
    rows = (tl.program_id(0) // across * SIDE + tl.arange(0, SIDE))[:, None]
    columns = (tl.program_id(0) % across * SIDE + tl.arange(0, SIDE))[None, :]
    inside = (rows < height) & (columns < width)
    values = tl.load(source + rows.to(tl.int64) * source_stride + columns, mask=inside)
    tl.store(target + columns.to(tl.int64) * height + rows, values, mask=inside)


def _quantized(x: Tensor, factor: Tensor, padded: int, rotate: bool) -> tuple[Tensor, Tensor]:
    x = _dense_rows(x)
    codes, scales = x.new_empty(len(x), padded, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    _launch(_quantize, len(x), x, factor, codes, scales, x.stride(0), x.shape[1], padded, ROTATE=rotate, BLOCKS=32)
    return codes, scales


def quantize_rotated(x: Tensor) -> tuple[Tensor, Tensor]:
    return _quantized(x, hadamard(x), x.shape[1] + -x.shape[1] % BLOCK, rotate=True)


def quantize_scaled(grad: Tensor, column_scales: Tensor) -> tuple[Tensor, Tensor]:
    return _quantized(grad, column_scales, grad.shape[1], rotate=False)


def _launch_product(kernel: Any, out: Tensor, *args: Any, **constants: Any) -> Tensor:
    tile = _tile(out.device)
    programs = triton.cdiv(out.shape[0], tile.ROWS) * triton.cdiv(out.shape[1], tile.COLUMNS)
    _launch(kernel, programs, *args, **constants, **tile._asdict())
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
    tokens, (width, depth) = len(codes), weight.shape
    out = codes.new_empty(tokens, width, dtype=dtype)
    # An absent term has size 0 and `out` for a pointer, so that one compiled kernel serves every projection.
    bias, bias_width = (out, 0) if bias is None else (bias.to(dtype), width)
    low, up = (_dense_rows(low_rank[0]), low_rank[1].T.contiguous()) if low_rank else (out, out)
    pointers = codes.contiguous(), scales, weight, weight_scales, out, bias, low, up
    sizes = weight.stride(0), tokens, width, depth, bias_width, low.stride(0), low.shape[1] if low_rank else 0
    return _launch_product(_forward, out, *pointers, *sizes)


def scaled_transposed_product(codes: Tensor, scales: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
    tokens, (depth, width) = len(codes), weight.shape
    # int8 tensor cores want the contracted dimension contiguous on both sides. The copy lives for this call only.
    turned = weight.new_empty(width, depth)
    programs = triton.cdiv(depth, 128) * triton.cdiv(width, 128)
    _launch(_transpose, programs, weight, turned, weight.stride(0), depth, width, SIDE=128, num_warps=8)
    out = scales.new_empty(tokens, width) if total is None else total
    arguments = codes.contiguous(), scales, turned, out, out.stride(0), tokens, width, depth
    return _launch_product(_backward, out, *arguments, ADD=total is not None)
