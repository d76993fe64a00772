"""Packs a matrix as published checkpoints have it. The makers' own packages need not be installed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_E4M3 = torch.float8_e4m3fn
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_GROUP = 32

Packed = tuple[dict[str, Tensor], Tensor]  # the stored tensors by the end of their keys, and the floats that they mean


class Format(NamedTuple):
    settings: dict[str, Any]  # the config's `quantization_config`
    pack: Callable[[Tensor], Packed]


def _groups_and_tops(weight: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """[rows, groups, size], and each group's largest magnitude: [rows, groups, 1]."""
    groups = weight.unflatten(1, (-1, size))
    return groups, groups.abs().amax(2, keepdim=True)


def _two_to_a_byte(codes: Tensor) -> Tensor:
    codes = codes.flatten(1).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _to_e2m1(values: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest codes, and their values."""
    table = _E2M1.to(values.device)
    sizes = torch.bucketize(values.abs(), (table[1:] + table[:-1]) / 2)
    return sizes + 8 * (values < 0), table[sizes].copysign(values)


def _fp8(weight: Tensor) -> Packed:
    blocks = weight.view(len(weight) // _GROUP, _GROUP, -1, _GROUP)
    scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(_E4M3).max
    codes = (blocks / scales).to(_E4M3)
    parts = {"weight": codes.view(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}
    return parts, (codes.float() * scales).view(weight.shape)


def _int4(weight: Tensor) -> Packed:
    groups, tops = _groups_and_tops(weight, _GROUP)
    scales = (tops / 7).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    parts = {"weight_packed": _two_to_a_byte(codes + 8).view(torch.int32), "weight_scale": scales[..., 0]}
    return parts, (codes * scales).flatten(1)


def _mxfp4(weight: Tensor) -> Packed:
    groups, tops = _groups_and_tops(weight, 32)
    exponents = (tops / 6).log2().ceil()
    codes, values = _to_e2m1(groups / exponents.exp2())
    parts = {"weight_packed": _two_to_a_byte(codes), "weight_scale": (exponents[..., 0] + 127).to(torch.uint8)}
    return parts, (values * exponents.exp2()).flatten(1)


def _nvfp4(weight: Tensor) -> Packed:
    groups, tops = _groups_and_tops(weight, 16)
    divisor = 6 * torch.finfo(_E4M3).max / tops.max()
    stored_scales = (tops / 6 * divisor).to(_E4M3)
    scales = stored_scales.float() / divisor
    codes, values = _to_e2m1(groups / scales)
    parts = {"weight_packed": _two_to_a_byte(codes), "weight_scale": stored_scales[..., 0]}
    return parts | {"weight_global_scale": divisor[None]}, (values * scales).flatten(1)


def _compressed(layout: str, kind: str, group: int) -> dict[str, Any]:
    weights = {"type": kind, "num_bits": 4, "strategy": "group", "group_size": group, "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


FORMATS = {
    "fp8": Format({"quant_method": "fp8", "weight_block_size": [_GROUP, _GROUP]}, _fp8),
    "int4": Format(_compressed("pack-quantized", "int", _GROUP), _int4),
    "mxfp4": Format(_compressed("mxfp4-pack-quantized", "float", 32), _mxfp4),
    "nvfp4": Format(_compressed("nvfp4-pack-quantized", "float", 16), _nvfp4),
}
