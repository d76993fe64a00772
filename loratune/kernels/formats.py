"""How a frozen matrix lies in a run of bytes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from loratune.kernels.four_bit import FP4Matrix, NF4Matrix
from loratune.kernels.int8 import Int8Matrix, RowScaledMatrix
from loratune.kernels.matrix import DenseMatrix, Matrix

_CLASSES: dict[str, type[Matrix]] = {
    "none": DenseMatrix,
    "int8": Int8Matrix,
    "nf4": NF4Matrix,
    "fp4": FP4Matrix,
    "bnb_int8": RowScaledMatrix,
}
_ALIGNMENT = 256


@dataclass(frozen=True)
class Format:
    quantization: str
    rows: int
    columns: int
    dtype: torch.dtype  # of unquantized weights

    def _spans(self) -> list[tuple[str, tuple[int, ...], torch.dtype, int]]:
        parts = _CLASSES[self.quantization].parts(self.rows, self.columns, self.dtype)
        return [(name, shape, dtype, math.prod(shape) * dtype.itemsize) for name, (shape, dtype) in parts.items()]

    @property
    def nbytes(self) -> int:
        return sum(size + -size % _ALIGNMENT for *_, size in self._spans())

    def view(self, raw: Tensor) -> Matrix:
        """The matrix that lives at the start of a uint8 tensor."""
        parts, offset = {}, 0
        for name, shape, dtype, size in self._spans():
            parts[name] = raw[offset : offset + size].view(dtype).view(shape)
            offset += size + -size % _ALIGNMENT
        return _CLASSES[self.quantization](self.rows, self.columns, **parts)
