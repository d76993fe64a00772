"""int8 products, forward and backward, from one stored copy of the weight.

The input dimension is rotated by a block Hadamard matrix H, which spreads outlier channels over their block:
x @ W.T = (x H) @ (W H).T. Both factors are then rounded to int8 with one scale a row. Backward folds the weight's
row scales into the output gradient, rounds that by token, multiplies by the same codes, and rotates back.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from loratune.kernels.choosing.choice import kernel_op, op
from loratune.kernels.matrices.matrix import LowRank, Matrix, Parts, tile_side
from loratune.kernels.support import product_dtype, support
from loratune.system.internals import int8_mm, is_fake

BLOCK = 64
_HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)]) / BLOCK**0.5
_hadamard_on: dict[tuple[torch.device, torch.dtype], Tensor] = {}


def hadamard(like: Tensor) -> Tensor:
    """H on a tensor's device and in its dtype, kept so that no step waits for the copy."""
    if is_fake(like):
        return _HADAMARD.to(like.device, like.dtype)
    if (like.device, like.dtype) not in _hadamard_on:
        _hadamard_on[like.device, like.dtype] = _HADAMARD.to(like.device, like.dtype)
    return _hadamard_on[like.device, like.dtype]


def rotate(x: Tensor) -> Tensor:
    """x H, after padding the width to whole blocks. H is its own inverse."""
    if x.shape[1] % BLOCK:
        x = F.pad(x, (0, -x.shape[1] % BLOCK))
    return (x.reshape(-1, BLOCK) @ hadamard(x)).view(x.shape)


def _round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales of an fp32 scratch tensor, which is overwritten."""
    scales = torch.maximum(x.amax(1), x.amin(1).neg_()).clamp_(min=1e-30).div_(127)
    return x.div_(scales[:, None]).round_().to(torch.int8), scales


def _scratch_rows(x: Tensor) -> int:
    """How many of its rows to widen to fp32 at a time, so that they stay in a CPU's cache."""
    return max(2 * BLOCK, support(x.device).tile_elements // 4 // x.shape[1])


def _by_rows(quantize: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> tuple[Tensor, Tensor]:
    step = _scratch_rows(x)
    if len(x) <= step:
        return quantize(x)
    codes, scales = zip(*map(quantize, x.split(step)), strict=True)
    return torch.cat(codes), torch.cat(scales)


def _integer_tiles(left: Tensor, right: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """left @ right for int8 operands, as fp32, a tile at a time. Each comes with its rows and columns."""
    tokens = len(left)
    inner, width = right.shape
    device = support(left.device)
    native = device.int8 and inner % 8 == 0 and width % 8 == 0
    if not native:
        left = left.float()
    elif device.cuda and tokens <= 16:  # cuBLAS wants over 16 rows
        left = F.pad(left, (0, 0, 0, 32 - tokens))

    step = max(BLOCK, max(tile_side(left), device.tile_elements // max(inner, tokens)) // BLOCK * BLOCK)
    for start in range(0, width, step):
        columns = slice(start, start + step)
        tile = right[:, columns]
        if not native:
            yield slice(None), columns, left @ tile.float()
            continue
        if device.cuda or tile.stride(0) == 1:  # cuBLAS wants the inner dimension contiguous on both sides
            tile = tile.T.contiguous().T
        else:
            tile = tile.contiguous()
        sums = int8_mm(left, tile)[:tokens]
        height = _scratch_rows(sums)
        for first in range(0, tokens, height):
            rows = slice(first, first + height)
            yield rows, columns, sums[rows].float()
        del sums  # before the next are made


@op
def round_rotated(rotated: Tensor) -> tuple[Tensor, Tensor]:
    return _round_rows(rotated)


@op
def round_scaled(grad: Tensor, column_scales: Tensor) -> tuple[Tensor, Tensor]:
    return _round_rows(grad * column_scales)


@kernel_op
def quantize_rotated(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of x H, [tokens, width in whole blocks], and their scales, [tokens]."""
    return _by_rows(lambda rows: round_rotated(rotate(rows.float())), x)


@kernel_op
def quantize_scaled(grad: Tensor, column_scales: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of grad * column_scales, [tokens, width], and their scales, [tokens]."""
    return _by_rows(lambda rows: round_scaled(rows, column_scales), grad)


@kernel_op
def scaled_product(
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    low_rank: LowRank | None,
    dtype: torch.dtype,
) -> Tensor:
    """codes @ weight.T with both sides' scales, plus the bias and the LoRA term: [tokens, the weight's rows]."""
    out = codes.new_empty(len(codes), len(weight), dtype=dtype)
    for rows, columns, tile in _integer_tiles(codes, weight.T):
        out[rows, columns].copy_(tile.mul_(scales[rows, None]).mul_(weight_scales[columns]))
    if low_rank:
        out.addmm_(*low_rank)
    return out if bias is None else out.add_(bias)


@kernel_op
def scaled_transposed_product(codes: Tensor, scales: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
    """codes @ weight with the codes' scales, in fp32 and still rotated. Adds to `total` in place."""
    out = scales.new_empty(len(codes), weight.shape[1]) if total is None else total
    for rows, columns, tile in _integer_tiles(codes, weight):
        if total is None:
            torch.mul(tile, scales[rows, None], out=out[rows, columns])
        else:
            out[rows, columns].addcmul_(tile, scales[rows, None])
    return out


@dataclass
class RowScaledMatrix(Matrix):
    """int8 codes with a scale a row and no rotation, as bitsandbytes stores them. Its products are in floats."""

    codes: Tensor
    scales: Tensor

    @staticmethod
    def parts(rows: int, columns: int, dtype: torch.dtype) -> Parts:
        return {"codes": ((rows, columns), torch.int8), "scales": ((rows,), torch.float32)}

    def tile(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return self.codes[start:stop].float().mul_(self.scales[start:stop, None]).to(dtype)

    def slice(self, start: int, stop: int) -> Matrix:
        return type(self)(stop - start, self.columns, self.codes[start:stop], self.scales[start:stop])


@dataclass
class Int8Matrix(RowScaledMatrix):
    """The codes of W H, multiplied as integers."""

    @staticmethod
    def parts(rows: int, columns: int, dtype: torch.dtype) -> Parts:
        return RowScaledMatrix.parts(rows, columns + -columns % BLOCK, dtype)

    def store(self, start: int, weight: Tensor) -> None:
        codes, scales = _round_rows(rotate(weight.float()))
        self.codes[start : start + len(weight)].copy_(codes)
        self.scales[start : start + len(weight)].copy_(scales)

    def tile(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return rotate(super().tile(start, stop, torch.float32))[:, : self.columns].to(dtype)

    def prepare(self, x: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
        return *quantize_rotated(x), product_dtype(x)

    def product(self, x: tuple[Tensor, Tensor, torch.dtype], bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
        codes, scales, dtype = x
        return scaled_product(codes, scales, self.codes, self.scales, bias, low_rank, dtype)

    def accumulate(self, grad: Tensor, total: Tensor | None) -> Tensor:
        return scaled_transposed_product(*quantize_scaled(grad, self.scales), self.codes, total)

    def finish(self, total: Tensor, dtype: torch.dtype) -> Tensor:
        return rotate(total.to(dtype))[:, : self.columns]
