"""4-bit weights, on bitsandbytes' stateless ops. Its modules repack weights in place, which breaks gradients."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from loratune.kernels.matrices.matrix import LowRank, Matrix, Parts

BLOCK = 64
_FEW_ROWS = 128  # up to here, bitsandbytes' product on packed weights beats unpacking them on most cards


def bitsandbytes_ops() -> Any:
    import bitsandbytes  # noqa: F401  (registers the ops; slow, so only when needed)

    return torch.ops.bitsandbytes


@dataclass
class NF4Matrix(Matrix):
    """Blocks of 64 values in row-major order, each with an fp32 scale. A block may straddle rows."""

    code: ClassVar[str] = "nf4"
    packed: Tensor
    absmax: Tensor
    first_row: int = 0

    @staticmethod
    def parts(rows: int, columns: int, dtype: torch.dtype) -> Parts:
        blocks = -(-rows * columns // BLOCK)
        return {"packed": ((blocks, BLOCK // 2), torch.uint8), "absmax": ((blocks,), torch.float32)}

    def store(self, start: int, weight: Tensor) -> None:
        first, within = divmod(start * self.columns, BLOCK)
        assert not within
        values = torch.nn.functional.pad(weight.flatten(), (0, -weight.numel() % BLOCK)).view(-1, BLOCK)
        packed, absmax = bitsandbytes_ops().quantize_4bit(values, BLOCK, self.code, torch.uint8)
        self.packed[first : first + len(values)].copy_(packed.view(len(values), -1))
        self.absmax[first : first + len(values)].copy_(absmax)

    def tile(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        first, within = divmod((self.first_row + start) * self.columns, BLOCK)
        count = (stop - start) * self.columns
        blocks = -(-(within + count) // BLOCK)
        packed = self.packed[first : first + blocks].view(-1, 1)
        absmax = self.absmax[first : first + blocks]
        values = bitsandbytes_ops().dequantize_4bit(packed, absmax, BLOCK, self.code, (blocks, BLOCK), dtype)
        return values.view(-1)[within : within + count].view(stop - start, self.columns)

    def product(self, x: Tensor, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
        if not x.is_cuda or len(x) > _FEW_ROWS or not len(x) or self.columns % BLOCK:
            return super().product(x, bias, low_rank)
        blocks_in_a_row = self.columns // BLOCK
        own = slice(self.first_row * blocks_in_a_row, (self.first_row + self.rows) * blocks_in_a_row)
        packed = self.packed[own].view(-1, 1)
        out = bitsandbytes_ops().gemm_4bit(x, packed, (self.rows, self.columns), self.absmax[own], BLOCK, self.code)
        if low_rank:
            out.addmm_(*low_rank)
        return out if bias is None else out.add_(bias)

    def slice(self, start: int, stop: int) -> Matrix:
        return replace(self, rows=stop - start, first_row=self.first_row + start)


class FP4Matrix(NF4Matrix):
    """The same layout, with bitsandbytes' other table of 16 values."""

    code = "fp4"
