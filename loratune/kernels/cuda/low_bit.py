"""Unpacks a matrix of 8-bit or 4-bit floats, or of int4 codes, in one pass, or as it is multiplied."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loratune.kernels.cuda.launch import dense_rows, launch
from loratune.kernels.matrices import four_bit
from loratune.kernels.matrices.low_bit import E4M3Matrix, GroupedMatrix, Int4Matrix, MXFP4Matrix, NVFP4Matrix
from loratune.kernels.matrices.matrix import Matrix

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_WIDEST_SPAN = 32  # no tile is narrower


@triton.jit
def _from_fp16_bits(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _from_e4m3(codes):
    """By moving bits, since cards before Ada have no such conversion."""
    values = _from_fp16_bits((codes & 128) << 8 | (codes & 127) << 7) * 256
    return tl.where((codes & 127) == 127, float("nan"), values)


@triton.jit
def _from_e2m1(codes):
    return _from_fp16_bits((codes & 8) << 12 | (codes & 7) << 9) * 16384


@triton.jit
def unpacked(
    codes, scales, extra, rows, first_column, width, group,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """[ROWS, COLUMNS] of a matrix in fp32, with zeros past its width. `rows` is [ROWS, 1], and all of them exist."""
    if KIND == "e4m3":
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        values = _from_e4m3(tl.load(codes + rows * width + columns, mask=columns < width, other=0).to(tl.int32))
    else:
        pairs = first_column // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        packed = tl.load(codes + rows * (width // 2) + pairs, mask=pairs < width // 2, other=0).to(tl.int32)
        if KIND == "table":
            # Not a load for each value, which Triton would prefetch through more shared memory than a card has.
            indices = tl.reshape(tl.interleave(packed >> 4, packed & 15), (ROWS * COLUMNS,))
            values = tl.gather(tl.load(extra + tl.arange(0, 16)), indices, 0)
        elif KIND == "int4":
            values = tl.interleave(packed & 15, packed >> 4).to(tl.float32)
        else:
            values = _from_e2m1(tl.interleave(packed & 15, packed >> 4))

    # A span is a run of columns that lie in one group.
    values = tl.reshape(values, (ROWS, COLUMNS // SPAN, SPAN))
    spans = first_column + tl.arange(0, COLUMNS // SPAN)[None, :] * SPAN
    places = rows * tl.cdiv(width, group) + spans // group
    factors = tl.load(scales + places, mask=spans < width, other=0)
    if KIND == "mxfp4":
        factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if KIND == "nvfp4":
        factors = tl.div_rn(_from_e4m3(factors.to(tl.int32)), tl.load(extra + rows))
    if KIND == "int4":
        values -= tl.load(extra + places, mask=spans < width, other=0).to(tl.float32)[:, :, None]
    return tl.reshape(values * factors[:, :, None], (ROWS, COLUMNS))


@triton.jit(do_not_specialize=["height"])
def _unpack(
    out, codes, scales, extra, group, height, width,
    KIND: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first_column = tl.program_id(0) % across * COLUMNS
    existing = tl.minimum(rows, height - 1)
    values = unpacked(codes, scales, extra, existing, first_column, width, group, KIND, ROWS, COLUMNS, SPAN)
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + rows * width + columns, values.to(out.dtype.element_ty), mask=(rows < height) & (columns < width))


@triton.jit(do_not_specialize=["tokens"])
def _few_rows(
    out, x, codes, scales, extra, group, tokens, width, depth, x_stride,
    KIND: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    down = tl.cdiv(tokens, ROWS)
    rows = (tl.program_id(0) % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) // down).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    existing = tl.minimum(columns, width - 1)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        inner = start + tl.arange(0, DEPTH)[None, :]
        left = tl.load(x + rows * x_stride + inner, mask=(rows < tokens) & (inner < depth), other=0.0)
        right = unpacked(codes, scales, extra, existing, start, depth, group, KIND, COLUMNS, DEPTH, SPAN).to(left.dtype)
        if _INTERPRETED:  # the interpreter has no bf16 arithmetic
            left = left.to(tl.float32)
            right = right.to(tl.float32)
        total = tl.dot(left, tl.trans(right), total)
    inside = (rows < tokens) & (columns[None, :] < width)
    tl.store(out + rows * width + columns[None, :], total.to(out.dtype.element_ty), mask=inside)


class Operands(NamedTuple):
    """A matrix as `unpacked` takes it."""

    kind: str
    codes: Tensor
    scales: Tensor
    extra: Tensor  # the table of values, the divisors or the zeros. A format with none repeats its scales
    group: int

    @property
    def arguments(self) -> tuple[Tensor, Tensor, Tensor, int]:
        return self.codes.contiguous(), self.scales.contiguous(), self.extra.contiguous(), self.group

    @property
    def constants(self) -> dict[str, Any]:
        return {"KIND": self.kind, "SPAN": math.gcd(self.group, _WIDEST_SPAN)}


@cache
def _table(code: str, device: torch.device) -> Tensor:
    from bitsandbytes.functional import get_4bit_type

    return get_4bit_type(code, "cpu").to(device)


def operands(matrix: Matrix) -> Operands:
    if isinstance(matrix, four_bit.NF4Matrix):  # whose blocks must not straddle rows
        first = matrix.first_row * matrix.columns // four_bit.BLOCK
        table = _table(matrix.code, matrix.packed.device)
        return Operands("table", matrix.packed[first:], matrix.absmax[first:], table, four_bit.BLOCK)
    assert isinstance(matrix, GroupedMatrix)
    group = matrix.group or matrix.columns + -matrix.columns % _WIDEST_SPAN
    if isinstance(matrix, NVFP4Matrix):
        return Operands("nvfp4", matrix.codes, matrix.scales, matrix.divisors, group)
    if isinstance(matrix, Int4Matrix):
        return Operands("int4", matrix.codes, matrix.scales, matrix.zeros, group)
    assert isinstance(matrix, E4M3Matrix | MXFP4Matrix)
    kind = "e4m3" if isinstance(matrix, E4M3Matrix) else "mxfp4"
    return Operands(kind, matrix.codes, matrix.scales, matrix.scales, group)


def unpack(codes: Tensor, matrix: GroupedMatrix, dtype: torch.dtype) -> Tensor:
    out = codes.new_empty(matrix.rows, matrix.columns, dtype=dtype)
    stored = operands(matrix)
    programs = triton.cdiv(matrix.rows, 16) * triton.cdiv(matrix.columns, 256)
    launch(_unpack, programs, out, *stored.arguments, *out.shape, **stored.constants, ROWS=16, COLUMNS=256)
    return out


def few_row_product(x: Tensor, matrix: GroupedMatrix) -> Tensor:
    x = dense_rows(x)
    out = x.new_empty(len(x), matrix.rows)
    stored = operands(matrix)
    side = 32  # narrow tiles, so that a matrix of 4,096 rows keeps 128 multiprocessors busy
    programs = triton.cdiv(len(x), side) * triton.cdiv(matrix.rows, side)
    launch(
        _few_rows, programs, out, x, *stored.arguments, *out.shape, matrix.columns, x.stride(0),
        **stored.constants, ROWS=side, COLUMNS=side, DEPTH=128, num_warps=4, num_stages=3,
    )  # fmt: skip
    return out
