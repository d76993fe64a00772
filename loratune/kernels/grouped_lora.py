"""A stack of frozen experts plus each one's LoRA, as one step of autograd, for rows that are sorted by expert."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from loratune.kernels.grouped import (
    group_rows,
    grouped_outer_product,
    grouped_product,
    packed_product,
    product_through_tiles,
    suits_packed_product,
)
from loratune.kernels.low_rank import Factors
from loratune.kernels.matrices.int8 import Int8Matrix, rotate
from loratune.kernels.matrices.matrix import Matrix
from loratune.kernels.support import product_dtype, support

# For the mean expert. The packed product unpacks a weight again for every 64 rows. With more, it is less work to write
# it to memory once and read it back.
_MOST_ROWS_TO_UNPACK_IN_PLACE = 256


class Stack(Protocol):
    """One matrix with all the experts' rows. Backward asks for it again, so a placement may move it in between."""

    @property
    def matrix(self) -> Matrix: ...


class Groups(NamedTuple):
    """Which of the sorted rows belong to which expert."""

    experts: Tensor  # [rows]
    bounds: Tensor  # [experts + 1]


def _each_expert(matrix: Matrix, bounds: Tensor, rows: int) -> Iterator[tuple[Matrix, slice]]:
    height = matrix.rows // (len(bounds) - 1)
    for expert, own_rows in group_rows(bounds, rows):
        yield matrix.slice(expert * height, (expert + 1) * height), own_rows


def _in_floats(out: Tensor, x: Tensor, matrix: Matrix, bounds: Tensor, transposed: bool) -> Tensor:
    has_few_rows = len(x) <= _MOST_ROWS_TO_UNPACK_IN_PLACE * (len(bounds) - 1)
    product = packed_product if has_few_rows and suits_packed_product(matrix) else product_through_tiles
    return product(out, x, matrix, bounds, transposed)


def _codes_and_scales(matrix: Int8Matrix, count: int) -> tuple[Tensor, Tensor]:
    """[experts, out, in] and [experts, out, 1]. The grouped product widens codes as it reads them."""
    return matrix.codes.unflatten(0, (count, -1)), matrix.scales.view(count, -1, 1)


def _frozen_product(x: Tensor, matrix: Matrix, bounds: Tensor) -> Tensor:
    """x @ W.T with each row's own expert: [rows, out]."""
    count = len(bounds) - 1
    out = x.new_empty(len(x), matrix.rows // count)
    if not support(x.device).cuda:  # a CPU never waits, and one expert at a time stays in its cache
        for expert, rows in _each_expert(matrix, bounds, len(x)):
            out[rows] = expert.product(expert.prepare(x[rows]), None, None)
        return out
    if type(matrix) is Int8Matrix:
        codes, scales = _codes_and_scales(matrix, count)
        return grouped_product(out, rotate(x), codes.mT, scales.mT, bounds, False)
    return _in_floats(out, x, matrix, bounds, transposed=True)


def _frozen_gradient(grad: Tensor, matrix: Matrix, bounds: Tensor) -> Tensor:
    """grad @ W with each row's own expert: [rows, in]."""
    if not support(grad.device).cuda:
        out = grad.new_empty(len(grad), matrix.columns)
        for expert, rows in _each_expert(matrix, bounds, len(grad)):
            out[rows] = expert.finish(expert.accumulate(grad[rows], None), grad.dtype)
        return out
    if type(matrix) is Int8Matrix:
        codes, scales = _codes_and_scales(matrix, len(bounds) - 1)
        rotated = grouped_product(grad.new_empty(len(grad), codes.shape[2]), grad, codes, scales, bounds, False)
        return matrix.finish(rotated, grad.dtype)
    return _in_floats(grad.new_empty(len(grad), matrix.columns), grad, matrix, bounds, transposed=False)


def factors_by_expert(a: Tensor, b: Tensor, count: int) -> Factors:
    """Views of PEFT's A, [experts * rank, in], and B, [out, rank * experts]: [experts, rank, in or out]."""
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 1, 0)


def _operands(a: Tensor, b: Tensor, count: int, dtype: torch.dtype) -> Factors:
    """Made for each call: kept copies of all the experts' factors would take gigabytes."""
    each_a, each_b = factors_by_expert(a, b, count)
    return each_a.to(dtype), b.new_empty(each_b.shape, dtype=dtype).copy_(each_b)


def _to_low_rank(x: Tensor, factors: Tensor, bounds: Tensor, scale: float) -> Tensor:
    """scale * x @ factor.T: [rows, rank]."""
    low = x.new_empty(len(x), factors.shape[1])
    return grouped_product(low, x, factors.mT, None, bounds, False, scale)


class _GroupedProjection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, stack: Stack, bounds: Tensor, scale: float, a: Tensor | None, b: Tensor | None
    ) -> Tensor:
        ctx.stack = stack
        ctx.scale = scale
        inputs = x.detach().to(product_dtype(x))
        out = _frozen_product(inputs, stack.matrix, bounds)
        if a is None or b is None:
            ctx.save_for_backward(bounds)
            return out.to(x.dtype)
        each_a, each_b = _operands(a, b, len(bounds) - 1, inputs.dtype)
        low = _to_low_rank(inputs, each_a, bounds, scale)
        ctx.save_for_backward(bounds, x, low, a, b)
        return grouped_product(out, low, each_b, None, bounds, True).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        bounds, *of_lora = ctx.saved_tensors
        grad = given.to(product_dtype(given)).contiguous()
        grad_x = grad_a = grad_b = None
        if ctx.needs_input_grad[0]:
            grad_x = _frozen_gradient(grad, ctx.stack.matrix, bounds)
        if of_lora:
            x, low, a, b = of_lora
            each_a, each_b = _operands(a, b, len(bounds) - 1, grad.dtype)
            grad_low = _to_low_rank(grad, each_b, bounds, ctx.scale)
            if grad_x is not None:
                grouped_product(grad_x, grad_low, each_a, None, bounds, True)
            grad_a = grouped_outer_product(grad_low, x.to(grad.dtype), bounds).view(a.shape)
            grad_b = grouped_outer_product(low, grad, bounds).permute(2, 1, 0).reshape(b.shape)
        if grad_x is not None:
            grad_x = grad_x.to(given.dtype)
        return grad_x, None, None, None, grad_a, grad_b


def project_grouped(
    x: Tensor, stack: Stack, biases: Tensor | None, groups: Groups, factors: Factors | None, scale: float
) -> Tensor:
    """x @ W.T + bias + scale * x @ A.T @ B.T, each row with its own expert's. `factors` are in PEFT's layout."""
    out = _GroupedProjection.apply(x, stack, groups.bounds, scale, *(factors or (None, None)))
    return out if biases is None else out + biases.index_select(0, groups.experts)
