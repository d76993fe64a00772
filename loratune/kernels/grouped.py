"""Products for rows that are sorted into groups, each with a matrix of its own.

Group g has the rows from bounds[g] to bounds[g + 1]. The bounds stay on the device: a card's kernels read them there,
so the host never waits. The torch routes here read them, and multiply a group at a time.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from loratune.kernels.choosing.choice import kernel_op
from loratune.kernels.matrices import four_bit
from loratune.kernels.matrices.low_bit import ActOrderInt4Matrix, GroupedMatrix
from loratune.kernels.matrices.matrix import DenseMatrix, Matrix
from loratune.kernels.support import support
from loratune.system.internals import is_fake


class Sorted(NamedTuple):
    """A row is one token for one of the groups that it chose. A choice is an index into the flattened choices."""

    choices: Tensor  # [rows]: each row's choice
    places: Tensor  # [rows]: each choice's row
    tokens: Tensor  # [rows]: each row's token
    groups: Tensor  # [rows]: each row's group
    bounds: Tensor  # [groups + 1], in int32


@kernel_op
def sort_into_groups(chosen: Tensor, count: int) -> Sorted:
    """`chosen` is [tokens, groups a token]. Within a group, rows keep their tokens' order."""
    groups, choices = chosen.flatten().long().sort(stable=True)
    places = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=chosen.device))
    bounds = torch.searchsorted(groups, torch.arange(count + 1, device=chosen.device), out_int32=True)
    return Sorted(choices, places, choices // chosen.shape[1], groups, bounds)


def group_rows(bounds: Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    """Each group that has rows, and which they are."""
    if is_fake(bounds):  # a memory trace has no values. It assumes even groups, so one stands for all
        yield 0, slice(0, -(-rows // (len(bounds) - 1)))
        return
    for group, (start, stop) in enumerate(pairwise(bounds.tolist())):
        if stop > start:
            yield group, slice(start, stop)


@kernel_op
def grouped_product(
    out: Tensor,  # [rows, width]
    x: Tensor,  # [rows, depth]
    matrices: Tensor,  # [groups, depth, width]
    scales: Tensor | None,  # for matrices of int8 codes: [groups, depth, 1] or [groups, 1, width]
    bounds: Tensor,  # [groups + 1]
    adds: bool,
    factor: float = 1.0,
) -> Tensor:
    """Write factor * x @ its group's matrix to `out`, or add it. Rows outside the bounds are left as they are."""
    for group, rows in group_rows(bounds, len(x)):
        matrix = matrices[group] if scales is None else (matrices[group] * scales[group]).to(x.dtype)
        out[rows].addmm_(x[rows], matrix, beta=int(adds), alpha=factor)
    return out


def product_through_tiles(out: Tensor, x: Tensor, matrix: Matrix, bounds: Tensor, transposed: bool) -> Tensor:
    """The grouped product for a matrix that has all the groups' rows, with as many at a time as fill a tile."""
    count = len(bounds) - 1
    height = matrix.rows // count
    step = max(1, support(x.device).tile_elements // (height * matrix.columns))
    if isinstance(matrix, DenseMatrix) and matrix.weight.dtype == x.dtype:  # nothing is copied
        step = count
    for first in range(0, count, step):
        stop = min(first + step, count)
        tile = matrix.tile(first * height, stop * height, x.dtype).unflatten(0, (stop - first, height))
        grouped_product(out, x, tile.mT if transposed else tile, None, bounds[first : stop + 1], False)
        del tile  # before the next is made
    return out


def suits_packed_product(matrix: Matrix) -> bool:
    """Whether each row has scales of its own, for runs of columns."""
    if isinstance(matrix, four_bit.NF4Matrix):
        return matrix.columns % four_bit.BLOCK == 0
    return isinstance(matrix, GroupedMatrix) and not isinstance(matrix, ActOrderInt4Matrix)


@kernel_op
def packed_product(out: Tensor, x: Tensor, matrix: Matrix, bounds: Tensor, transposed: bool) -> Tensor:
    """The same product. Its kernel unpacks weights as it reads them, and reads none of a group that has no rows."""
    return product_through_tiles(out, x, matrix, bounds, transposed)


@kernel_op
def grouped_outer_product(left: Tensor, right: Tensor, bounds: Tensor) -> Tensor:
    """left.T @ right over each group's rows, in fp32: [groups, left's width, right's width]."""
    out = left.new_zeros(len(bounds) - 1, left.shape[1], right.shape[1], dtype=torch.float32)
    for group, rows in group_rows(bounds, len(left)):
        out[group] = left[rows].T.float() @ right[rows].float()
    return out
