"""PEFT's two files, and the keys in them."""

import re
from collections.abc import Collection
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loratune.errors import InputError
from loratune.model.targets import modules_named
from loratune.system.downloads import find_file
from loratune.weights.layout import Layout, unwrapped
from loratune.weights.source import read_json

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

# Our config keys that fix an adapter's shape and scale, and PEFT's names for them.
SHAPE_SETTINGS = {"lora_r": "r", "lora_alpha": "lora_alpha", "use_rslora": "use_rslora", "use_dora": "use_dora"}

# What a key may end with.
LORA_A = "lora_A.weight"  # [rank, in]
LORA_B = "lora_B.weight"  # [out, rank]
MAGNITUDE = "lora_magnitude_vector"  # [out]
EMBEDDING_A = "lora_embedding_A"  # [rank, vocabulary]
EMBEDDING_B = "lora_embedding_B"  # [hidden, rank]
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # [new tokens, hidden]
TRAINED_PARTS = (LORA_A, LORA_B, MAGNITUDE, EMBEDDING_A, EMBEDDING_B, TOKEN_ROWS)
COPIED_PARTS = ("weight", "bias")  # of a module of `modules_to_save`, which has the base's own keys

# PEFT wraps a module once for each of its parameters that is adapted. With two, the first one's keys have this.
INNER = ".base_layer"
# In rank_pattern and alpha_pattern: PEFT doubles both for the experts' fused projection, if its halves were named.
FUSED_PATTERN = r".*\.gate_up_proj"
STACKS = ("gate_up_proj", "up_proj", "down_proj")  # in the order of wrapping

# Of a table in `modules_to_save` that was resized, PEFT also saves these two, which the adapted model does not read.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.(weight|bias)$")
_PREFIX = "base_model.model."
_PART = "|".join([*map(re.escape, TRAINED_PARTS), r"(?:token_adapter\.)?(?:base_layer\.)?(?:weight|bias)"])
_KEY = re.compile(rf"(.+?)\.({_PART})")


class Key(NamedTuple):
    """A tensor's key in an adapter's file: a module of the base model, and which part of it."""

    module: str
    part: str

    @classmethod
    def parse(cls, key: str) -> "Key":
        name = key.removeprefix(_PREFIX)
        match = _KEY.fullmatch(name)
        if match:
            return cls(match[1], match[2])
        module, _, part = name.rpartition(".")
        return cls(module, part)

    def __str__(self) -> str:
        return f"{_PREFIX}{self.module}.{self.part}"

    @property
    def base_tensor(self) -> str | None:
        """The base model's name for this tensor, if it is a copy of a frozen one, trained or not."""
        kind = self.part.rpartition(".")[2]
        if self.part in TRAINED_PARTS or kind not in COPIED_PARTS:
            return None
        return f"{self.module}.{kind}"


def read_settings(adapter: str) -> dict[str, Any]:
    """The values in adapter_config.json."""
    path = find_file(adapter, CONFIG_FILE)
    if path is None:
        raise InputError(f"The adapter {adapter} has no {CONFIG_FILE}. Name a folder that PEFT or loratune wrote.")
    return read_json(path)


def doubles_fused_rank(settings: dict[str, Any]) -> bool:
    """Whether the adapter's ranks and alphas differ in just that way."""
    return (
        bool(settings.get("target_parameters"))
        and settings.get("rank_pattern") == {FUSED_PATTERN: 2 * settings.get("r", 0)}
        and settings.get("alpha_pattern") == {FUSED_PATTERN: 2 * settings.get("lora_alpha", 0)}
    )


def rescaled(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The settings with another scale, which the experts' fused projection follows."""
    changed = settings | changes
    if doubles_fused_rank(settings):
        changed["alpha_pattern"] = {FUSED_PATTERN: 2 * changed["lora_alpha"]}
    return changed


def stacks_by_module(settings: dict[str, Any], modules: Collection[str]) -> dict[str, str]:
    """For those of an adapter's modules that stand for a stack of experts, that parameter's name."""
    targets = settings.get("target_parameters") or ()
    stacks = {}
    for module in modules:
        owner = module.removesuffix(INNER)
        if not owner.endswith(".experts") and owner + INNER not in modules:
            continue
        names = [f"{owner}.{stack}" for stack in STACKS]
        targeted = [name for name in names if any(_names_it(target, name) for target in targets)]
        if targeted:
            stacks[module] = targeted[0] if module.endswith(INNER) else targeted[-1]
    return stacks


def _names_it(target: str, name: str) -> bool:
    return f".{name}".endswith(f".{unwrapped(target)}")


def trained_token_ids(settings: dict[str, Any]) -> dict[str, list[int]]:
    """The tokens whose rows an adapter replaces, by the end of each table's name. A bare list is for any name."""
    indices = settings.get("trainable_token_indices") or {}
    return indices if isinstance(indices, dict) else {"": indices}


def token_ids_of_table(settings: dict[str, Any], layout: Layout, table: str) -> list[int]:
    """The tokens that an adapter's rows for this embedding or head belong to, in the file's order."""
    for name, ids in trained_token_ids(settings).items():
        if table.endswith(name) or layout.current_name(name) == table:
            return ids
    return []


def ties_copies(settings: dict[str, Any]) -> bool:
    """Whether PEFT gives a tied embedding and head one copy. It knows them by these names alone."""
    names = {name.rpartition(".")[2] for name in settings.get("modules_to_save") or ()}
    return bool(settings.get("ensure_weight_tying") and names & {"embed_tokens", "lm_head"})


def copied_keys(settings: dict[str, Any], layout: Layout) -> set[str]:
    """The keys of the trained tensors that an adapter must hold for its `modules_to_save`."""
    targets = settings.get("modules_to_save") or ()
    modules = {name for target in targets for name in modules_named(target, layout.module_names, layout)}
    if ties_copies(settings):
        modules |= {tied.removesuffix(".weight") for name in modules for tied in layout.tied_names(f"{name}.weight")}
    keys = [Key(module, part) for module in modules for part in COPIED_PARTS]
    return {str(key) for key in keys if key.base_tensor in layout.tensors}


def _weights_file(adapter: str) -> Path:
    path = find_file(adapter, WEIGHTS_FILE) or find_file(adapter, "adapter_model.bin")
    if path is None:
        raise InputError(f"The adapter {adapter} has no {WEIGHTS_FILE}. Name a folder that PEFT or loratune wrote.")
    return path


def _read_tensors(path: Path, shapes_only: bool) -> dict[str, Tensor]:
    try:
        if path.suffix == ".bin":
            return torch.load(path, "meta" if shapes_only else "cpu", weights_only=True)
        with safe_open(path, "pt") as file:
            keys = file.keys()
            if shapes_only:
                return {key: torch.empty(file.get_slice(key).get_shape(), device="meta") for key in keys}
            return {key: file.get_tensor(key) for key in keys}
    except UnpicklingError:
        raise InputError(f"torch cannot read {path} safely. Use an adapter that has {WEIGHTS_FILE}.") from None
    except (SafetensorError, RuntimeError, OSError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy or download it again.") from None


def read_adapter(adapter: str, shapes_only: bool = False) -> dict[str, Tensor]:
    """The tensors under the file's own keys. With `shapes_only` they are on the meta device."""
    tensors = _read_tensors(_weights_file(adapter), shapes_only)
    return {key: tensor for key, tensor in tensors.items() if not _SPARE_COPY.search(key)}
