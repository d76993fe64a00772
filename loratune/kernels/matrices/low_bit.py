"""The formats in which models are published: codes of 8 or 4 bits, with a scale for each group of a row's columns.

Every scale is kept by row, even where a file has one for a block or a whole tensor. So any rows are a matrix of the
same format, and experts stack by putting their rows together. Products are in floats.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from loratune.kernels.choosing.choice import kernel_op
from loratune.kernels.matrices.matrix import LowRank, Matrix, Parts

_FP4_SHIFT = 14  # fp16's exponent bias less E2M1's
FEW_ROWS = 64  # up to here, a card multiplies the codes as it reads them


def nibbles(packed: Tensor) -> Tensor:
    """[..., n] bytes as [..., 2n] values from 0 to 15. A byte's low half comes first."""
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)


def group_count(columns: int, group: int) -> int:
    """How many scales a row has. A `group` of 0 is the whole row."""
    return -(-columns // group) if group else 1


def _shrunk_fp4(packed: Tensor) -> Tensor:
    """E2M1 values over 2**_FP4_SHIFT, in fp32. Moving their bits into an fp16's needs no table on the device."""
    codes = nibbles(packed).to(torch.int16)
    sign = (codes & 8).bitwise_left_shift_(12)
    bits = codes.bitwise_and_(7).bitwise_left_shift_(9).bitwise_or_(sign)
    return bits.view(torch.float16).float()


@dataclass
class GroupedMatrix(Matrix):
    """What these formats share. Each one gives `grouped_parts` and `_floats`."""

    group: int  # columns to a scale, or 0 for all of them
    codes: Tensor
    scales: Tensor  # [rows, groups]

    @staticmethod
    def grouped_parts(rows: int, columns: int, groups: int) -> Parts:
        """The shape and dtype of each tensor that the format stores."""
        raise NotImplementedError

    def _floats(self) -> Tensor:
        """All rows in fp32, as [rows, groups, columns of a group]."""
        raise NotImplementedError

    def _in_groups(self, values: Tensor) -> Tensor:
        """[rows, columns] as [rows, groups, columns of a group]. A short last group is padded."""
        size = self.group or self.columns
        if self.columns % size:
            values = F.pad(values, (0, -self.columns % size))
        return values.unflatten(1, (-1, size))

    def by_row(self) -> dict[str, Tensor]:
        """The parts whose first dimension is the matrix's rows."""
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: part for name, part in parts.items() if isinstance(part, Tensor) and part.ndim == 2}

    def slice(self, start: int, stop: int) -> "GroupedMatrix":
        parts: dict = {name: part[start:stop] for name, part in self.by_row().items()}
        return replace(self, rows=stop - start, **parts)

    def tile(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        rows = self.slice(start, stop)
        return unpack(rows.codes, rows, dtype)

    def product(self, x: Any, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
        if not x.is_cuda or len(x) > FEW_ROWS or isinstance(self, ActOrderInt4Matrix):
            return super().product(x, bias, low_rank)
        out = few_row_product(x, self)
        if low_rank:
            out.addmm_(*low_rank)
        return out if bias is None else out.add_(bias)


@kernel_op
def few_row_product(x: Tensor, matrix: GroupedMatrix) -> Tensor:
    """x @ W.T. Its kernel writes no unpacked weight, which is most of the cost when the rows are few."""
    return Matrix.product(matrix, x, None, None)


@kernel_op
def unpack(codes: Tensor, matrix: GroupedMatrix, dtype: torch.dtype) -> Tensor:
    """The whole matrix in floats. `codes` are its own, and say which device's kernel applies."""
    values = matrix._floats().flatten(1)
    return values[:, : matrix.columns].to(dtype).contiguous()


@dataclass
class E4M3Matrix(GroupedMatrix):
    """FP8 codes with fp32 scales."""

    @staticmethod
    def grouped_parts(rows: int, columns: int, groups: int) -> Parts:
        return {"codes": ((rows, columns), torch.uint8), "scales": ((rows, groups), torch.float32)}

    def _floats(self) -> Tensor:
        values = self.codes.view(torch.float8_e4m3fn).float()
        return self._in_groups(values).mul_(self.scales[..., None])


@dataclass
class MXFP4Matrix(GroupedMatrix):
    """E2M1 codes. A scale is a power of two, stored as its exponent plus 127."""

    @staticmethod
    def grouped_parts(rows: int, columns: int, groups: int) -> Parts:
        return {"codes": ((rows, columns // 2), torch.uint8), "scales": ((rows, groups), torch.uint8)}

    def _floats(self) -> Tensor:
        exponents = self.scales.int().add_(_FP4_SHIFT)  # fp32's have the same bias
        scales = exponents.bitwise_left_shift_(23).view(torch.float32)
        return self._in_groups(_shrunk_fp4(self.codes)).mul_(scales[..., None])


@dataclass
class NVFP4Matrix(GroupedMatrix):
    """E2M1 codes. The scales are FP8 codes, which an fp32 number for the whole tensor divides."""

    divisors: Tensor  # [rows, 1]

    @staticmethod
    def grouped_parts(rows: int, columns: int, groups: int) -> Parts:
        return MXFP4Matrix.grouped_parts(rows, columns, groups) | {"divisors": ((rows, 1), torch.float32)}

    def _floats(self) -> Tensor:
        scales = self.scales.view(torch.float8_e4m3fn).float().div_(self.divisors).mul_(2**_FP4_SHIFT)
        return self._in_groups(_shrunk_fp4(self.codes)).mul_(scales[..., None])


@dataclass
class Int4Matrix(GroupedMatrix):
    """(code - zero) * scale, with codes from 0 to 15."""

    zeros: Tensor  # [rows, groups]

    @staticmethod
    def grouped_parts(rows: int, columns: int, groups: int) -> Parts:
        return {
            "codes": ((rows, columns // 2), torch.uint8),
            "scales": ((rows, groups), torch.float32),
            "zeros": ((rows, groups), torch.uint8),
        }

    def _floats(self) -> Tensor:
        values = self._in_groups(nibbles(self.codes).float())
        return values.sub_(self.zeros[..., None]).mul_(self.scales[..., None])


@dataclass
class ActOrderInt4Matrix(Int4Matrix):
    """GPTQ's `desc_act`: the columns of a group lie anywhere in the row."""

    column_groups: Tensor  # [columns]

    @staticmethod
    def grouped_parts(rows: int, columns: int, groups: int) -> Parts:
        return Int4Matrix.grouped_parts(rows, columns, groups) | {"column_groups": ((columns,), torch.int32)}

    def tile(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        values = nibbles(self.codes[start:stop]).float()
        values.sub_(self.zeros[start:stop].index_select(1, self.column_groups))
        return values.mul_(self.scales[start:stop].index_select(1, self.column_groups)).to(dtype)
