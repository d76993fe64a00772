"""Grouped products in one launch, with the groups' bounds read on the card.

torch's own grouped_mm does that only in bf16 on Hopper and data-centre Blackwell cards. On others it copies the bounds
to the host and loops.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from loratune.kernels.cuda.launch import dense_rows, launch
from loratune.kernels.cuda.low_bit import operands, unpacked
from loratune.kernels.grouped import Sorted
from loratune.kernels.matrices.matrix import Matrix

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_ROWS = 64
_DEPTH = 32


@triton.jit
def _dot(left, right, total):
    if _INTERPRETED:  # the interpreter has no bf16 arithmetic
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, total)


@triton.jit(do_not_specialize=["rows", "per_token", "count"])
def _sort(chosen, choices, places, tokens, groups, bounds, rows, per_token, count, BLOCK: tl.constexpr):
    """A group a program: it counts the choices of earlier groups, and then numbers its own."""
    group = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, rows, BLOCK):
        own = start + tl.arange(0, BLOCK)
        earlier += (tl.load(chosen + own, mask=own < rows, other=count) < group).to(tl.int32)
    first = tl.sum(earlier, 0)
    tl.store(bounds + group, first)

    for start in range(0, rows, BLOCK):
        own = start + tl.arange(0, BLOCK)
        found = tl.load(chosen + own, mask=own < rows, other=-1)
        is_ours = tl.minimum(found, count) == group  # one more program takes the choices of no group
        targets = first + tl.cumsum(is_ours.to(tl.int32), 0) - 1
        tl.store(choices + targets, own, mask=is_ours)
        tl.store(places + own, targets, mask=is_ours)
        tl.store(tokens + targets, own // per_token, mask=is_ours)
        tl.store(groups + targets, found, mask=is_ours)
        first += tl.sum(is_ours.to(tl.int32), 0)


@triton.jit
def _find_tile(tile, bounds, groups, GROUPS: tl.constexpr, ROWS: tl.constexpr):
    """Its group, and which of that group's tiles it is. No tile straddles two groups."""
    every = tl.arange(0, GROUPS)
    starts = tl.load(bounds + every, mask=every < groups, other=0)
    stops = tl.load(bounds + every + 1, mask=every < groups, other=0)
    tiles = (stops - starts + ROWS - 1) // ROWS
    are_passed = tl.cumsum(tiles, 0) <= tile
    return tl.sum(are_passed.to(tl.int32), 0), tile - tl.sum(tl.where(are_passed, tiles, 0), 0)


@triton.jit(do_not_specialize=["bounds", "groups"])
def _product(
    out, x, matrices, scales, bounds, groups, depth, width, factor,
    out_stride, x_stride, group_stride, depth_stride, width_stride,
    SCALED: tl.constexpr, ADDS: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A tile a program. The programs past the last tile do nothing."""
    across = tl.cdiv(width, COLUMNS)
    group, tile = _find_tile(tl.program_id(0) // across, bounds, groups, GROUPS, ROWS)
    if group < groups:
        rows = tl.load(bounds + group).to(tl.int64) + tile * ROWS + tl.arange(0, ROWS)[:, None]
        columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        in_rows = rows < tl.load(bounds + group + 1)
        in_columns = columns < width
        matrix = matrices + group.to(tl.int64) * group_stride + columns * width_stride

        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, depth, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            left = tl.load(x + rows * x_stride + inner[None, :], in_rows & (inner[None, :] < depth), other=0.0)
            right = tl.load(matrix + inner[:, None] * depth_stride, in_columns & (inner[:, None] < depth), other=0)
            if SCALED == "depth":
                own_scales = tl.load(scales + group * depth + inner, mask=inner < depth, other=0.0)
                right = right.to(tl.float32) * own_scales[:, None]
            if SCALED == "width":
                right = right.to(tl.float32)
            total = _dot(left, right.to(left.dtype), total)
        if SCALED == "width":
            total *= tl.load(scales + group * width + columns, mask=in_columns, other=0.0)

        total *= factor
        target = out + rows * out_stride + columns
        if ADDS:
            total += tl.load(target, mask=in_rows & in_columns, other=0.0).to(tl.float32)
        tl.store(target, total.to(out.dtype.element_ty), mask=in_rows & in_columns)


@triton.jit(do_not_specialize=["bounds", "groups"])
def _packed_product(
    out, x, codes, scales, extra, size, bounds, groups, depth, width, out_stride, x_stride,
    KIND: tl.constexpr, SPAN: tl.constexpr, TRANSPOSED: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """As `_product`. A group's weights are [width, depth] if they are to be transposed, else [depth, width]."""
    across = tl.cdiv(width, COLUMNS)
    group, tile = _find_tile(tl.program_id(0) // across, bounds, groups, GROUPS, ROWS)
    if group < groups:
        rows = tl.load(bounds + group).to(tl.int64) + tile * ROWS + tl.arange(0, ROWS)[:, None]
        in_rows = rows < tl.load(bounds + group + 1)
        first_column = tl.program_id(0) % across * COLUMNS
        columns = first_column + tl.arange(0, COLUMNS)

        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, depth, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            left = tl.load(x + rows * x_stride + inner[None, :], in_rows & (inner[None, :] < depth), other=0.0)
            # Past an edge the last row is read again. It meets zeros, or its results are never stored.
            if TRANSPOSED:
                lines = group.to(tl.int64) * width + tl.minimum(columns, width - 1)[:, None]
                right = unpacked(codes, scales, extra, lines, start, depth, size, KIND, COLUMNS, DEPTH, SPAN)
                total = _dot(left, tl.trans(right.to(left.dtype)), total)
            else:
                lines = group.to(tl.int64) * depth + tl.minimum(inner, depth - 1)[:, None]
                right = unpacked(codes, scales, extra, lines, first_column, width, size, KIND, DEPTH, COLUMNS, SPAN)
                total = _dot(left, right.to(left.dtype), total)
        inside = in_rows & (columns[None, :] < width)
        tl.store(out + rows * out_stride + columns[None, :], total.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _outer_product(
    out, left, right, bounds, height, width, left_stride, right_stride,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A tile of one group's result a program. A group with no rows gets zeros."""
    across = tl.cdiv(width, COLUMNS)
    per_group = tl.cdiv(height, HEIGHT) * across
    group = tl.program_id(0) // per_group
    place = tl.program_id(0) % per_group
    lines = place // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = place % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = tl.load(bounds + group)
    stop = tl.load(bounds + group + 1)

    total = tl.zeros((HEIGHT, COLUMNS), tl.float32)
    for start in range(first, stop, DEPTH):
        rows = (start + tl.arange(0, DEPTH)).to(tl.int64)
        inside = rows < stop
        ours = tl.load(left + rows[None, :] * left_stride + lines, inside[None, :] & (lines < height), other=0.0)
        theirs = tl.load(right + rows[:, None] * right_stride + columns, inside[:, None] & (columns < width), other=0.0)
        total = _dot(ours, theirs, total)
    target = out + (group.to(tl.int64) * height + lines) * width + columns
    tl.store(target, total, mask=(lines < height) & (columns < width))


def sort_into_groups(chosen: Tensor, count: int) -> Sorted:
    rows = chosen.numel()
    indices = [chosen.new_empty(rows, dtype=torch.int64) for _ in range(4)]
    bounds = chosen.new_empty(count + 1, dtype=torch.int32)
    launch(_sort, count + 1, chosen.contiguous(), *indices, bounds, rows, chosen.shape[1], count, BLOCK=1024)
    choices, places, tokens, groups = indices
    return Sorted(choices, places, tokens, groups, bounds)


def _programs(rows: int, groups: int, width: int, tile_columns: int) -> int:
    """Each group may end in a tile that is not full."""
    return (rows // _ROWS + min(groups, rows)) * triton.cdiv(width, tile_columns)


def grouped_product(
    out: Tensor, x: Tensor, matrices: Tensor, scales: Tensor | None, bounds: Tensor, adds: bool, factor: float = 1.0
) -> Tensor:
    x = dense_rows(x)
    groups, depth, width = matrices.shape
    scaled = "no"
    if scales is not None:
        scaled = "width" if scales.shape[1:] == (1, width) else "depth"
    # Widths that 16 does not divide take more registers.
    columns = 128 if width > 32 and width % 16 == depth % 16 == 0 else 32
    programs = _programs(len(x), groups, width, columns)
    launch(
        _product, programs, out, x, matrices, x if scales is None else scales.contiguous(), bounds,
        groups, depth, width, float(factor), out.stride(0), x.stride(0), *matrices.stride(),
        SCALED=scaled, ADDS=adds, GROUPS=triton.next_power_of_2(groups),
        ROWS=_ROWS, COLUMNS=columns, DEPTH=_DEPTH, num_warps=8 if columns == 128 else 4, num_stages=3,
    )  # fmt: skip
    return out


def packed_product(out: Tensor, x: Tensor, matrix: Matrix, bounds: Tensor, transposed: bool) -> Tensor:
    x = dense_rows(x)
    groups = len(bounds) - 1
    width = out.shape[1]
    stored = operands(matrix)
    launch(
        _packed_product, _programs(len(x), groups, width, 128), out, x, *stored.arguments, bounds,
        groups, x.shape[1], width, out.stride(0), x.stride(0),
        **stored.constants, TRANSPOSED=transposed, GROUPS=triton.next_power_of_2(groups),
        ROWS=_ROWS, COLUMNS=128, DEPTH=2 * _DEPTH, num_warps=8, num_stages=2,
    )  # fmt: skip
    return out


def grouped_outer_product(left: Tensor, right: Tensor, bounds: Tensor) -> Tensor:
    left = dense_rows(left)
    right = dense_rows(right)
    groups = len(bounds) - 1
    height = left.shape[1]
    width = right.shape[1]
    out = left.new_empty(groups, height, width, dtype=torch.float32)
    programs = groups * triton.cdiv(height, 32) * triton.cdiv(width, 128)
    launch(
        _outer_product, programs, out, left, right, bounds, height, width, left.stride(0), right.stride(0),
        HEIGHT=32, COLUMNS=128, DEPTH=_DEPTH, num_warps=8,
    )  # fmt: skip
    return out
