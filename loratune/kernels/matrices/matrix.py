"""Frozen matrices: the products that training needs, whatever form the weights are stored in."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loratune.kernels.matrices import blocks
from loratune.kernels.support import support

Parts = dict[str, tuple[tuple[int, ...], torch.dtype]]
LowRank = tuple[Tensor, Tensor]  # (tokens x r, r x width): their product is added to a result

_FEW_ROWS = 256  # as in decoding
_TILE_FOR_FEW_ROWS = 2**20  # elements. Moving the tile then costs as much as using it, so it must stay in the cache


def tile_side(operand: Tensor) -> int:
    """The least side of a weight tile. The operand is read again for each tile, so a large one wants few tiles."""
    return min(len(operand), 1024) * 4 // operand.element_size()  # the same bytes in every dtype


def _is_small_on_a_cpu(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and 0 < x.shape[0] <= _FEW_ROWS


def _product_by_thread(out: Tensor, x: Tensor, tile: Tensor, low_rank: LowRank | None) -> None:
    """out = x @ tile.T + low_rank. Each thread multiplies the rows that it has just unpacked, from its own cache.

    BLAS would deal them out anew.
    """
    threads = torch.get_num_threads()
    shares = 1 if tile.shape[0] % threads else threads
    products = torch.bmm(x.expand(shares, -1, -1), tile.unflatten(0, (shares, -1)).mT)
    if low_rank is not None:
        low, up = low_rank
        products.baddbmm_(low.expand(shares, -1, -1), up.unflatten(1, (shares, -1)).transpose(0, 1))
    out.unflatten(1, (shares, -1)).copy_(products.transpose(0, 1))


@dataclass
class Matrix:
    """A rows x columns weight, multiplied a dequantized tile at a time. A format needs only `tile`."""

    rows: int
    columns: int

    @staticmethod
    def parts(rows: int, columns: int, dtype: torch.dtype) -> Parts:
        """The shape and dtype of each tensor that the format stores."""
        raise NotImplementedError

    def store(self, start: int, weight: Tensor) -> None:
        """Encode float rows into this matrix, from row `start`."""
        raise NotImplementedError

    def tile(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Rows as floats."""
        raise NotImplementedError

    def slice(self, start: int, stop: int) -> "Matrix":
        """Rows as a matrix on the same memory."""
        raise NotImplementedError

    def take(self, indices: Tensor) -> Tensor:
        """Any rows, for the formats that embeddings and heads have."""
        raise NotImplementedError

    def tile_ranges(self, device: torch.device, at_least: int = 0) -> Iterator[tuple[int, int]]:
        """The first and the stop row of each tile, sized for `device`."""
        return self._ranges(support(device).tile_elements, at_least)

    def _ranges(self, elements: int, at_least: int) -> Iterator[tuple[int, int]]:
        step = max(64, max(at_least, elements // self.columns) // 64 * 64)
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def _product_ranges(self, operand: Tensor) -> Iterator[tuple[int, int]]:
        elements = support(operand.device).tile_elements
        if _is_small_on_a_cpu(operand):
            elements = min(elements, _TILE_FOR_FEW_ROWS)
        return self._ranges(elements, tile_side(operand))

    def prepare(self, x: Tensor) -> Any:
        """The input as `product` wants it. Matrices of one format can share it."""
        return x

    def product(self, x: Any, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
        """x @ W.T + bias + low_rank."""
        out = self._of_few_rows(x, low_rank) if _is_small_on_a_cpu(x) else self._of_many_rows(x, low_rank)
        return out if bias is None else out.add_(bias)

    def _of_many_rows(self, x: Tensor, low_rank: LowRank | None) -> Tensor:
        # The LoRA term goes first. The large product adds to it at no cost; the other way round takes a second pass.
        out = x.new_empty(len(x), self.rows) if low_rank is None else torch.mm(*low_rank)
        for start, stop in self._product_ranges(x):
            blocks.product_into(out[:, start:stop], x, self.tile(start, stop, x.dtype).T, keep=low_rank is not None)
        return out

    def _of_few_rows(self, x: Tensor, low_rank: LowRank | None) -> Tensor:
        out = x.new_empty(x.shape[0], self.rows)
        for start, stop in self._product_ranges(x):
            own_term = None if low_rank is None else (low_rank[0], low_rank[1][:, start:stop])
            _product_by_thread(out[:, start:stop], x, self.tile(start, stop, x.dtype), own_term)
        return out

    def accumulate(self, grad: Tensor, total: Tensor | None) -> Tensor:
        """total + grad @ W, in place, in a form that `finish` takes."""
        for start, stop in self._product_ranges(grad):
            tile = self.tile(start, stop, grad.dtype)
            if total is None:
                total = blocks.product(grad[:, start:stop], tile)
            else:
                blocks.product_into(total, grad[:, start:stop], tile, keep=True)
            del tile  # before the next is made
        assert total is not None
        return total

    def finish(self, total: Tensor, dtype: torch.dtype) -> Tensor:
        """The input's gradient, from what `accumulate` has summed."""
        return total


@dataclass
class DenseMatrix(Matrix):
    """Floats, as the checkpoint has them."""

    weight: Tensor

    @staticmethod
    def parts(rows: int, columns: int, dtype: torch.dtype) -> Parts:
        return {"weight": ((rows, columns), dtype)}

    def store(self, start: int, weight: Tensor) -> None:
        self.weight[start : start + len(weight)].copy_(weight)

    def tile(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return self.weight[start:stop].to(dtype)

    def slice(self, start: int, stop: int) -> Matrix:
        return DenseMatrix(stop - start, self.columns, self.weight[start:stop])

    def take(self, indices: Tensor) -> Tensor:
        return self.weight[indices]

    def _product_ranges(self, operand: Tensor) -> Iterator[tuple[int, int]]:
        if operand.dtype == self.weight.dtype:  # nothing is copied, so nothing needs tiles
            return iter([(0, self.rows)])
        return super()._product_ranges(operand)
