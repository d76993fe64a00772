"""What a config.json's `quantization_config` says of the files. A variant that is not known here is refused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loratune.kernels.matrices.formats import grouped_name

Settings = dict[str, Any]


class UnknownVariantError(Exception):
    """Its text names the variant."""


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint's quantized matrices are stored."""

    packing: str  # their layout in the files: a name in `packings.PACKINGS`
    kind: str  # their format in memory
    group: int = 0  # columns to a scale, or 0 for all of them
    block_rows: int = 0  # rows to a scale, where FP8 is by block
    has_zeros: bool = False

    @property
    def quantization(self) -> str:
        return grouped_name(self.kind, self.group)


def _require(method: str, settings: Settings, key: str, *known: Any) -> Any:
    """The setting, which must be among the known values. The first of those is its default."""
    value = settings.get(key)
    if value is None:
        return known[0]
    if isinstance(value, str):
        value = value.lower()
    if value not in known:
        raise UnknownVariantError(f"{method} ({key}: {value})")
    return value


def _group_size(method: str, settings: Settings) -> int:
    size = settings.get("group_size", 128)
    if size in (-1, None):
        return 0
    if not isinstance(size, int) or size < 1:
        raise UnknownVariantError(f"{method} (group_size: {size})")
    return size


def _fp8_blocks(method: str, block: Any) -> Scheme:
    if block is None:
        return Scheme("fp8", "e4m3")
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not is_pair or not all(isinstance(side, int) and side > 0 for side in block):
        raise UnknownVariantError(f"{method} (blocks of {block})")
    return Scheme("fp8", "e4m3", group=block[1], block_rows=block[0])


def _fp8(settings: Settings) -> Scheme:
    _require("FP8", settings, "fmt", "e4m3")
    _require("FP8", settings, "expert_dtype", "fp8")
    _require("FP8", settings, "scale_fmt", "float", "ue8m0")
    return _fp8_blocks("FP8", settings.get("weight_block_size"))


def _mxfp4(settings: Settings) -> Scheme:
    return Scheme("gpt_oss", "mxfp4", group=32)


def _awq(settings: Settings) -> Scheme:
    _require("AWQ", settings, "bits", 4)
    _require("AWQ", settings, "version", "gemm")
    _require("AWQ", settings, "format", "gemm")
    if settings.get("backend") == "llm-awq":
        raise UnknownVariantError("AWQ (backend: llm-awq)")
    return Scheme("awq", "int4", _group_size("AWQ", settings), has_zeros=True)


def _gptq(settings: Settings) -> Scheme:
    _require("GPTQ", settings, "bits", 4)
    _require("GPTQ", settings, "is_marlin_format", False)
    _require("GPTQ", settings, "pack_dtype", "int32")
    for key in ("rotation", "adapter"):
        _require("GPTQ", settings, key, None)
    if any((settings.get("dynamic") or {}).values()):  # an empty entry only leaves modules in floats
        raise UnknownVariantError("GPTQ (dynamic: settings that differ by module)")
    version_key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version = _require("GPTQ", settings, version_key, "gptq", "gptq_v2")
    group = _group_size("GPTQ", settings)
    kind = "int4_act_order" if settings.get("desc_act") and group else "int4"
    return Scheme(version, kind, group, has_zeros=True)


def _compressed_group(stored_as: str | None, weights: Settings) -> Scheme:
    method = f"compressed-tensors' {stored_as}"
    if stored_as in ("float-quantized", "naive-quantized"):
        _require(method, weights, "type", "float")
        _require(method, weights, "num_bits", 8)
        _require(method, weights, "symmetric", True)
        strategy = _require(method, weights, "strategy", "tensor", "channel", "block")
        return _fp8_blocks(method, weights.get("block_structure") if strategy == "block" else None)
    if stored_as not in ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"):
        raise UnknownVariantError(method)

    _require(method, weights, "num_bits", 4)
    _require(method, weights, "actorder", False, "weight", "static")  # the others move columns between groups
    if stored_as == "pack-quantized":
        _require(method, weights, "type", "int")
        strategy = _require(method, weights, "strategy", "group", "channel")
        group = _group_size(method, weights) if strategy == "group" else 0
        return Scheme("compressed_int4", "int4", group, has_zeros=not weights.get("symmetric", True))
    _require(method, weights, "symmetric", True)
    if stored_as == "nvfp4-pack-quantized":
        return Scheme("compressed_nvfp4", "nvfp4", _require(method, weights, "group_size", 16))
    return Scheme("compressed_mxfp4", "mxfp4", _require(method, weights, "group_size", 32))


def _compressed_tensors(settings: Settings) -> Scheme:
    method = "compressed-tensors"
    _require(method, settings.get("sparsity_config") or {}, "format", "dense")
    if settings.get("transform_config"):
        raise UnknownVariantError(f"{method} (transform_config: rotated weights)")
    groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]
    schemes = {
        _compressed_group(group.get("format") or settings.get("format"), group["weights"])
        for group in groups
        if group.get("weights")
    }
    if len(schemes) != 1:
        raise UnknownVariantError(f"{method} (config_groups: {len(schemes)} formats of weights)")
    return schemes.pop()


def _modelopt(settings: Settings) -> Scheme:
    known = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")
    if not settings.get("quant_algo"):
        raise UnknownVariantError("ModelOpt (no quant_algo)")
    if "nvfp4" not in _require("ModelOpt", settings, "quant_algo", *known):
        return Scheme("fp8", "e4m3")
    return Scheme("modelopt_nvfp4", "nvfp4", _require("ModelOpt", settings, "group_size", 16))


_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}


def read_scheme(settings: Settings) -> Scheme | None:
    """None for a checkpoint in floats, or one of bitsandbytes'."""
    method = settings.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        return None
    if not isinstance(method, str) or method not in _METHODS:
        raise UnknownVariantError(str(method).upper())
    return _METHODS[method](settings)
