"""How each maker lays a quantized matrix out in a file: its keys, their shapes, and the order of its bits."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from loratune.kernels.matrices.low_bit import (
    ActOrderInt4Matrix,
    E4M3Matrix,
    GroupedMatrix,
    Int4Matrix,
    MXFP4Matrix,
    NVFP4Matrix,
    group_count,
    nibbles,
)
from loratune.weights.published.schemes import Scheme, UnknownVariantError

Shape = tuple[int, ...]
_PER_WORD = 8  # 4-bit codes in an int32
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Naming(NamedTuple):
    """The ends of one matrix's keys. They all start alike."""

    weight: str  # of the key that it would have in floats
    parts: dict[str, str]  # by role. Every matrix has "codes" and "scales"


class Expected(NamedTuple):
    """What one of a matrix's tensors may look like."""

    shapes: list[Shape]
    dtypes: tuple[torch.dtype, ...]


def _unpack_words(words: Tensor) -> Tensor:
    """[..., n] int32 as [..., 8n] codes, lowest bits first."""
    return nibbles(words.flatten().view(torch.uint8)).view(*words.shape[:-1], -1)


def _as_bytes(tensor: Tensor, rows: int) -> Tensor:
    return tensor.flatten().view(torch.uint8).view(rows, -1)


@dataclass(frozen=True)
class Packing:
    """One maker's layout. A `shape` is [rows, columns], or [experts, rows, columns] for a stack."""

    namings: ClassVar[list[Naming]]
    transposed: ClassVar[bool] = False  # the model's tensor is [..., columns, rows]
    scheme: Scheme

    def shape(self, codes: Shape) -> Shape:
        """The matrix's, from that of its codes."""
        raise NotImplementedError

    def expected(self, shape: Shape) -> dict[str, Expected]:
        """The tensors that a matrix must have, by role."""
        raise NotImplementedError

    def matrix(self, parts: dict[str, Tensor], shape: Shape) -> GroupedMatrix:
        """Still packed. A stack becomes one run of rows."""
        raise NotImplementedError

    def _groups(self, shape: Shape) -> int:
        return group_count(shape[-1], self.scheme.group)


class FP8(Packing):
    """transformers' and compressed-tensors'. Despite its name, `scale_inv` multiplies the codes too."""

    namings: ClassVar = [
        Naming("", {"codes": "", "scales": "_scale_inv"}),
        Naming(".weight", {"codes": ".weight", "scales": ".weight_scale", "zeros": ".weight_zero_point"}),
    ]

    def shape(self, codes: Shape) -> Shape:
        return codes

    def expected(self, shape: Shape) -> dict[str, Expected]:
        *experts, rows, _ = shape
        if self.scheme.block_rows:
            scales = [(*experts, math.ceil(rows / self.scheme.block_rows), self._groups(shape))]
        else:
            scales = [(*experts, rows, 1), (*experts, rows), (*experts, 1, 1), (*experts, 1), tuple(experts)]
        return {
            "codes": Expected([shape], (torch.float8_e4m3fn,)),
            "scales": Expected(scales, (*_FLOATS, torch.float8_e8m0fnu)),
        }

    def matrix(self, parts: dict[str, Tensor], shape: Shape) -> GroupedMatrix:
        *experts, rows, columns = shape
        scales = parts["scales"].float().view(math.prod(experts), -1, self._groups(shape))
        rows_to_a_scale = self.scheme.block_rows or rows // scales.shape[1]
        scales = scales.repeat_interleave(rows_to_a_scale, dim=1)[:, :rows].flatten(0, 1)
        return E4M3Matrix(len(scales), columns, self.scheme.group, _as_bytes(parts["codes"], len(scales)), scales)


class GptOss(Packing):
    """Stacked experts in MXFP4, with codes of [experts, rows, groups, 16] bytes."""

    namings: ClassVar = [Naming("", {"codes": "_blocks", "scales": "_scales"})]
    transposed = True

    def shape(self, codes: Shape) -> Shape:
        return (*codes[:-2], codes[-2] * 32)

    def expected(self, shape: Shape) -> dict[str, Expected]:
        scales = (*shape[:-1], self._groups(shape))
        return {"codes": Expected([(*scales, 16)], (torch.uint8,)), "scales": Expected([scales], (torch.uint8,))}

    def matrix(self, parts: dict[str, Tensor], shape: Shape) -> GroupedMatrix:
        rows = math.prod(shape[:-1])
        return MXFP4Matrix(rows, shape[-1], 32, _as_bytes(parts["codes"], rows), _as_bytes(parts["scales"], rows))


class CompressedMXFP4(GptOss):
    """The same bits, for one linear layer."""

    namings: ClassVar = [Naming(".weight", {"codes": ".weight_packed", "scales": ".weight_scale"})]
    transposed = False

    def shape(self, codes: Shape) -> Shape:
        return codes[0], codes[1] * 2

    def expected(self, shape: Shape) -> dict[str, Expected]:
        return super().expected(shape) | {"codes": Expected([(shape[0], shape[1] // 2)], (torch.uint8,))}


class CompressedNVFP4(CompressedMXFP4):
    namings: ClassVar = [
        Naming(".weight", {"codes": ".weight_packed", "scales": ".weight_scale", "divisor": ".weight_global_scale"})
    ]

    def expected(self, shape: Shape) -> dict[str, Expected]:
        return {
            "codes": Expected([(shape[0], shape[1] // 2)], (torch.uint8,)),
            "scales": Expected([(shape[0], self._groups(shape))], (torch.float8_e4m3fn,)),
            "divisor": Expected([(1,), ()], _FLOATS),
        }

    def matrix(self, parts: dict[str, Tensor], shape: Shape) -> GroupedMatrix:
        rows, columns = shape
        divisors = parts["divisor"].float().expand(rows, 1)
        return NVFP4Matrix(rows, columns, 16, parts["codes"], _as_bytes(parts["scales"], rows), divisors)


class ModelOptNVFP4(CompressedNVFP4):
    """The same bits under other keys. The number for the whole tensor multiplies."""

    namings: ClassVar = [
        Naming(".weight", {"codes": ".weight", "scales": ".weight_scale", "factor": ".weight_scale_2"})
    ]

    def expected(self, shape: Shape) -> dict[str, Expected]:
        expected = super().expected(shape)
        expected["factor"] = expected.pop("divisor")
        return expected

    def matrix(self, parts: dict[str, Tensor], shape: Shape) -> GroupedMatrix:
        return super().matrix(parts | {"divisor": 1 / parts["factor"].float()}, shape)


class CompressedInt4(Packing):
    """Codes are packed along a row, and zeros along a column. Both are stored plus 8."""

    namings: ClassVar = [
        Naming(
            ".weight",
            {
                "codes": ".weight_packed",
                "scales": ".weight_scale",
                "zeros": ".weight_zero_point",
                "shape": ".weight_shape",
            },
        )
    ]

    def shape(self, codes: Shape) -> Shape:
        return codes[0], codes[1] * _PER_WORD

    def expected(self, shape: Shape) -> dict[str, Expected]:
        rows, columns = shape
        expected = {
            "codes": Expected([(rows, columns // _PER_WORD)], (torch.int32,)),
            "scales": Expected([(rows, self._groups(shape))], _FLOATS),
        }
        if self.scheme.has_zeros:
            expected["zeros"] = Expected([(math.ceil(rows / _PER_WORD), self._groups(shape))], (torch.int32,))
        return expected

    def matrix(self, parts: dict[str, Tensor], shape: Shape) -> GroupedMatrix:
        rows, columns = shape
        scales = parts["scales"].float()
        if self.scheme.has_zeros:
            zeros = _unpack_words(parts["zeros"].T).T[:rows]
        else:
            zeros = torch.full(scales.shape, 8, dtype=torch.uint8)
        return Int4Matrix(rows, columns, self.scheme.group, _as_bytes(parts["codes"], rows), scales, zeros)


class AWQ(Packing):
    """Everything is transposed. A word holds 8 rows of one column, the even rows first."""

    namings: ClassVar = [Naming(".weight", {"codes": ".qweight", "scales": ".scales", "zeros": ".qzeros"})]

    def shape(self, codes: Shape) -> Shape:
        return codes[1] * _PER_WORD, codes[0]

    def expected(self, shape: Shape) -> dict[str, Expected]:
        rows, columns = shape
        return {
            "codes": Expected([(columns, rows // _PER_WORD)], (torch.int32,)),
            "scales": Expected([(self._groups(shape), rows)], _FLOATS),
            "zeros": Expected([(self._groups(shape), rows // _PER_WORD)], (torch.int32,)),
        }

    @staticmethod
    def _by_row(words: Tensor) -> Tensor:
        """[n, rows / 8] words as [rows, n] codes."""
        codes = _unpack_words(words).view(len(words), -1, 2, 4)  # [n, words, even or odd, 4]
        return codes.permute(1, 3, 2, 0).reshape(-1, len(words))

    def matrix(self, parts: dict[str, Tensor], shape: Shape) -> GroupedMatrix:
        rows, columns = shape
        codes = self._by_row(parts["codes"])
        packed = codes[:, 0::2] | (codes[:, 1::2] << 4)
        zeros = self._by_row(parts["zeros"])
        return Int4Matrix(rows, columns, self.scheme.group, packed, parts["scales"].float().T, zeros)


class GPTQv2(Packing):
    """Everything is transposed. A word of codes holds 8 columns, and a word of zeros 8 rows."""

    namings: ClassVar = [
        Naming(".weight", {"codes": ".qweight", "scales": ".scales", "zeros": ".qzeros", "groups": ".g_idx"})
    ]

    def shape(self, codes: Shape) -> Shape:
        return codes[1], codes[0] * _PER_WORD

    def expected(self, shape: Shape) -> dict[str, Expected]:
        rows, columns = shape
        expected = {
            "codes": Expected([(columns // _PER_WORD, rows)], (torch.int32,)),
            "scales": Expected([(self._groups(shape), rows)], _FLOATS),
            "zeros": Expected([(self._groups(shape), rows // _PER_WORD)], (torch.int32,)),
        }
        if self.scheme.kind == "int4_act_order":
            expected["groups"] = Expected([(columns,)], (torch.int32,))
        return expected

    def _zeros(self, words: Tensor) -> Tensor:
        return _unpack_words(words).T

    def matrix(self, parts: dict[str, Tensor], shape: Shape) -> GroupedMatrix:
        rows, columns = shape
        group = self.scheme.group
        codes = _as_bytes(parts["codes"].T, rows)
        scales = parts["scales"].float().T
        zeros = self._zeros(parts["zeros"])
        in_order = torch.arange(columns) // (group or columns)
        column_groups = parts.get("groups", in_order)
        if self.scheme.kind == "int4_act_order":
            if column_groups.min() < 0 or column_groups.max() >= self._groups(shape):
                raise UnknownVariantError("GPTQ (g_idx names a group that has no scale)")
            return ActOrderInt4Matrix(rows, columns, group, codes, scales, zeros, column_groups)
        if not torch.equal(column_groups.long(), in_order):
            raise UnknownVariantError("GPTQ (g_idx is out of order, though desc_act is false)")
        return Int4Matrix(rows, columns, group, codes, scales, zeros)


class GPTQ(GPTQv2):
    """The first and usual version, which stores each zero less one."""

    def _zeros(self, words: Tensor) -> Tensor:
        zeros = super()._zeros(words)
        if zeros.max() == 15:  # some readers make 16 of it, and others 0
            raise UnknownVariantError("GPTQ (a zero point that its first version cannot hold)")
        return zeros + 1


PACKINGS: dict[str, type[Packing]] = {
    "fp8": FP8,
    "gpt_oss": GptOss,
    "compressed_mxfp4": CompressedMXFP4,
    "compressed_nvfp4": CompressedNVFP4,
    "modelopt_nvfp4": ModelOptNVFP4,
    "compressed_int4": CompressedInt4,
    "awq": AWQ,
    "gptq": GPTQ,
    "gptq_v2": GPTQv2,
}
