"""Which of a checkpoint's matrices are quantized already, and bitsandbytes' layout. `published/` has the others."""

import json
import re
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from loratune.errors import InputError
from loratune.kernels.matrices.four_bit import BLOCK, FP4Matrix, NF4Matrix, bitsandbytes_ops
from loratune.kernels.matrices.int8 import RowScaledMatrix
from loratune.kernels.matrices.matrix import Matrix
from loratune.weights.layout import Layout
from loratune.weights.published.packed import packed_keys
from loratune.weights.published.schemes import Scheme, read_scheme
from loratune.weights.recipes import find_recipes
from loratune.weights.shards import Stored

_COMPANION = re.compile(r"\.(weight\.(absmax|quant_map|nested_\w+|quant_state\.\w+)|SCB|weight_format)$")
_SCALES = re.compile(r"(.+)\.(weight\.absmax|SCB)")
_SAME_CODES = {"bnb_int8": "int8", "nf4": "nf4", "fp4": "nf4", "e4m3": "fp8"}
_QUANTIZED_MODULES = "loratune_quantized_modules"
_PACKED_KEYS = "loratune_packed_keys"
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]\d*\.")


def _settings(model_config: Any) -> dict[str, Any]:
    """A multimodal model may have them in its text config."""
    for config in (model_config, getattr(model_config, "text_config", None)):
        settings = getattr(config, "quantization_config", None)
        if settings:
            return settings
    return {}


def published_scheme(model_config: Any) -> Scheme | None:
    """None for a checkpoint in floats, or one of bitsandbytes'."""
    return read_scheme(_settings(model_config))


def stored_quantization(model_config: Any) -> str | None:
    """The format of the checkpoint's quantized matrices, such as `nf4` or `int4-g128`. None if it is in floats."""
    scheme = published_scheme(model_config)
    if scheme:
        return scheme.quantization
    settings = _settings(model_config)
    if not settings:
        return None
    if settings.get("load_in_8bit"):
        return "bnb_int8"
    return settings.get("bnb_4bit_quant_type", "fp4")


def check_can_become(model: str, stored: str, wanted: str) -> None:
    """A quantized checkpoint is never rounded again, so `quantization` may only name the codes that it has."""
    if wanted not in ("none", _SAME_CODES.get(stored)):
        raise InputError(
            f"{model} is quantized already ({stored}), so it cannot become {wanted}. "
            "Remove `quantization`, or use the unquantized model."
        )


def note_quantized_modules(model_config: Any, keys: list[str]) -> None:
    """Keep in the config which modules the checkpoint's keys show to be quantized.

    The config's own list of skipped modules does not tell: it holds patterns, whose meaning and whose names have
    changed between versions of transformers, and it leaves out what transformers skips unasked.
    """
    if not keys:
        return
    scheme = published_scheme(model_config)
    if scheme:  # the first expert speaks for its stack, which keeps the list short
        packed = [key for key in packed_keys(scheme, keys) if not _LATER_EXPERT.search(key)]
        _settings(model_config)[_PACKED_KEYS] = sorted(packed)
    else:
        matches = filter(None, map(_SCALES.fullmatch, keys))
        _settings(model_config)[_QUANTIZED_MODULES] = sorted(match[1] for match in matches)


def _is_listed(name: str, entry: str) -> bool:
    """Whether an entry of a config's list of modules, which is a pattern or part of a name, covers this one."""
    if entry.startswith("re:"):
        return bool(re.match(entry.removeprefix("re:"), name))
    return fnmatchcase(f".{name}.", f"*.{entry}.*")


def _packed_modules(settings: dict[str, Any], layout: Layout) -> set[str]:
    if _PACKED_KEYS in settings:
        return {name.removesuffix(".weight") for name in find_recipes(layout, settings[_PACKED_KEYS])}
    # A plan for a config with no weights beside it has only the config's word.
    skipped = settings.get("modules_to_not_convert") or settings.get("ignore") or ()
    names = [name.removesuffix(".weight") for name, tensor in layout.tensors.items() if tensor.ndim > 1]
    return {name for name in names if not any(_is_listed(name, entry) for entry in skipped)}


def quantized_modules(model_config: Any, layout: Layout) -> set[str]:
    """The linear layers and the stacks of experts that the checkpoint stores quantized, by their names in the model."""
    settings = _settings(model_config)
    if published_scheme(model_config):
        return _packed_modules(settings, layout)
    if _QUANTIZED_MODULES in settings:
        return {layout.current_name(name) for name in settings[_QUANTIZED_MODULES]}
    # A plan for a config with no weights beside it has only the config's word.
    skipped = [layout.current_name(name) for name in settings.get("llm_int8_skip_modules") or ()]
    return {name for name in layout.module_names if not any(f".{part}." in f".{name}." for part in skipped)}


def is_companion(name: str) -> bool:
    """Whether a checkpoint key holds scales for another key's codes."""
    return bool(_COMPANION.search(name))


def is_quantized(stored: dict[str, Stored], name: str) -> bool:
    """Whether a checkpoint key holds codes."""
    return f"{name}.absmax" in stored or name.removesuffix("weight") + "SCB" in stored


def _read_8_bit(stored: dict[str, Stored], name: str) -> Matrix:
    codes = stored[name].read()  # [rows, columns]
    scales = stored[name.removesuffix("weight") + "SCB"].read().float() / 127  # [rows]
    return RowScaledMatrix(codes.shape[0], codes.shape[1], codes, scales)


def _read_block_scales(stored: dict[str, Stored], name: str, state: dict[str, Any]) -> Tensor:
    """One for each of the file's blocks. With double quantization they are codes themselves."""
    absmax = stored[f"{name}.absmax"].read()
    if "nested_offset" not in state:
        return absmax.float()
    nested_absmax = stored[f"{name}.nested_absmax"].read()
    nested_map = stored[f"{name}.nested_quant_map"].read()
    dequantize = bitsandbytes_ops().dequantize_blockwise
    centred = dequantize(absmax, nested_absmax, nested_map, state["nested_blocksize"], torch.float32)
    return centred + state["nested_offset"]


def _read_4_bit(stored: dict[str, Stored], name: str) -> Matrix:
    code = "nf4" if f"{name}.quant_state.bitsandbytes__nf4" in stored else "fp4"
    state = json.loads(stored[f"{name}.quant_state.bitsandbytes__{code}"].read().numpy().tobytes())
    if state["blocksize"] % BLOCK:
        raise InputError(f"{name} is quantized in blocks of {state['blocksize']}. Use the unquantized model.")
    packed = stored[name].read().view(-1).view(torch.uint8)
    missing_bytes = -len(packed) % (BLOCK // 2)
    if missing_bytes:
        packed = torch.nn.functional.pad(packed, (0, missing_bytes))
    packed = packed.view(-1, BLOCK // 2)  # [blocks, bytes], with two codes to a byte
    scales = _read_block_scales(stored, name, state).repeat_interleave(state["blocksize"] // BLOCK)
    rows, columns = state["shape"]
    matrix_class = NF4Matrix if code == "nf4" else FP4Matrix
    return matrix_class(rows, columns, packed, scales[: len(packed)])


def read_quantized(stored: dict[str, Stored], name: str) -> Matrix:
    """The matrix whose codes are under this key, still quantized."""
    if f"{name}.absmax" in stored:
        return _read_4_bit(stored, name)
    return _read_8_bit(stored, name)
