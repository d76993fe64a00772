"""How a frozen matrix lies in a run of bytes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from loratune.kernels.matrices.four_bit import FP4Matrix, NF4Matrix
from loratune.kernels.matrices.fp8 import FP8Matrix
from loratune.kernels.matrices.int8 import Int8Matrix, RowScaledMatrix
from loratune.kernels.matrices.low_bit import (
    ActOrderInt4Matrix,
    E4M3Matrix,
    GroupedMatrix,
    Int4Matrix,
    MXFP4Matrix,
    NVFP4Matrix,
    group_count,
)
from loratune.kernels.matrices.matrix import DenseMatrix, Matrix

_CLASSES: dict[str, type[Matrix]] = {
    "none": DenseMatrix,
    "int8": Int8Matrix,
    "nf4": NF4Matrix,
    "fp4": FP4Matrix,
    "bnb_int8": RowScaledMatrix,
}
_GROUPED_CLASSES: dict[str, type[GroupedMatrix]] = {
    "fp8": FP8Matrix,
    "e4m3": E4M3Matrix,
    "mxfp4": MXFP4Matrix,
    "nvfp4": NVFP4Matrix,
    "int4": Int4Matrix,
    "int4_act_order": ActOrderInt4Matrix,
}
_ALIGNMENT = 256


def grouped_name(kind: str, group: int) -> str:
    """Such as `int4-g128`, for a scale to every 128 columns. With one scale to a row it is just the kind."""
    return f"{kind}-g{group}" if group else kind


def kind_and_group(quantization: str) -> tuple[str, int]:
    kind, _, group = quantization.partition("-g")
    return kind, int(group or 0)


class _Part(NamedTuple):
    """One of the tensors that a format stores."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def aligned_bytes(self) -> int:
        return self.nbytes + -self.nbytes % _ALIGNMENT


@dataclass(frozen=True)
class Format:
    """A matrix's shape, and the form in which it is stored."""

    quantization: str
    rows: int
    columns: int
    dtype: torch.dtype  # of unquantized weights

    def _parts(self) -> list[_Part]:
        kind, group = kind_and_group(self.quantization)
        if kind in _GROUPED_CLASSES:
            parts = _GROUPED_CLASSES[kind].grouped_parts(self.rows, self.columns, group_count(self.columns, group))
        else:
            parts = _CLASSES[kind].parts(self.rows, self.columns, self.dtype)
        return [_Part(name, shape, dtype) for name, (shape, dtype) in parts.items()]

    @property
    def nbytes(self) -> int:
        return sum(part.aligned_bytes for part in self._parts())

    def view(self, raw: Tensor) -> Matrix:
        """The matrix that lives at the start of a uint8 tensor."""
        tensors = {}
        offset = 0
        for part in self._parts():
            tensors[part.name] = raw[offset : offset + part.nbytes].view(part.dtype).view(part.shape)
            offset += part.aligned_bytes
        kind, group = kind_and_group(self.quantization)
        if kind in _GROUPED_CLASSES:
            return _GROUPED_CLASSES[kind](self.rows, self.columns, group, **tensors)
        return _CLASSES[kind](self.rows, self.columns, **tensors)
