"""Write a network's adapter so that plain PEFT loads it onto the class that the checkpoint declares."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from loratune.model.adapters.files import (
    CONFIG_FILE,
    COPIED_PARTS,
    FUSED_PATTERN,
    INNER,
    SHAPE_SETTINGS,
    TOKEN_ROWS,
    WEIGHTS_FILE,
    Key,
)
from loratune.model.adapters.parameters import (
    adapted_modules,
    adapted_parameters,
    named_adapters,
    tied_keys,
    token_tables,
    trained_copies,
)
from loratune.model.network import Network
from loratune.weights.layout import Layout, unwrapped


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _target_names(network: Network) -> list[str]:
    """Short names where they pick the same modules in the whole plain model, else full ones."""
    adapted = adapted_modules(network)
    short = {_last_part(name) for name in adapted}
    layout = network.layout
    picked = [name for name in (*layout.module_names, *layout.tensors) if _last_part(name) in short]
    # PEFT takes these two, together, for the halves of the experts' fused projection.
    would_name_experts = "gate_proj" in short and any(name.endswith("experts.gate_up_proj") for name in layout.tensors)
    if all(name in adapted for name in picked) and not would_name_experts:
        return sorted(short)
    return sorted(adapted)


def _copied_names(network: Network) -> list[str]:
    """For `modules_to_save`, by the same rule. PEFT would look in the file for a vision tower's norm of that name."""
    copied = [*trained_copies(network), *(Key.parse(key).module for key in tied_keys(network))]
    short = {_last_part(name) for name in copied}
    picked = [name for name in network.layout.module_names if _last_part(name) in short]
    return sorted(short if all(name in copied for name in picked) else copied)


def _parameter_settings(network: Network) -> dict[str, Any]:
    """What adapter_config.json says of adapters on stacked experts and on routers."""
    adapted = adapted_parameters(network).values()
    if not adapted:
        return {}
    names = {each.parameter_name for each in adapted}
    short = {".".join(name.split(".")[-2:]) for name in names}
    picked = {name for name in network.layout.tensors if name.endswith(tuple(f".{end}" for end in short))}
    settings: dict[str, Any] = {"target_parameters": sorted(short if picked == names else names)}
    config = network.spec.config
    if any(each.rank != config.lora_r for each in adapted):
        settings["rank_pattern"] = {FUSED_PATTERN: 2 * config.lora_r}
        settings["alpha_pattern"] = {FUSED_PATTERN: 2 * config.lora_alpha}
    return settings


def peft_settings(network: Network) -> dict[str, Any]:
    """The values of adapter_config.json."""
    config = network.spec.config
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.model,
        "revision": config.revision,
        **{peft_key: getattr(config, key) for key, peft_key in SHAPE_SETTINGS.items()},
        "lora_dropout": config.lora_dropout,
        "target_modules": _target_names(network),
        **_parameter_settings(network),
        "fan_in_fan_out": any(module.frozen.transposed for module in adapted_modules(network).values()),
        "bias": "none",
        "inference_mode": True,
    }
    if config.lora_alpha % 1 == 0:
        settings["lora_alpha"] = int(config.lora_alpha)
    if config.modules_to_save:
        settings["modules_to_save"] = _copied_names(network)
    if tied_keys(network):
        settings["ensure_weight_tying"] = True
    if token_tables(network):
        settings["trainable_token_indices"] = dict.fromkeys(token_tables(network), list(network.spec.new_token_ids))
    return settings


def _saved_key(layout: Layout, key: str) -> str:
    module, part = Key.parse(key)
    if part in (TOKEN_ROWS, *COPIED_PARTS):  # PEFT renames only LoRA's keys
        return key
    owner = module.removesuffix(INNER)
    if _last_part(owner) in ("experts", "gate") and f"{owner.rpartition('.')[0]}.experts.down_proj" in layout.tensors:
        return key  # a checkpoint that has other names for these has no stacks
    own = f"{module}.{part}"
    is_garbled = not own.endswith(layout.renamed(own))  # PEFT ignores a rule that only removes a prefix
    for name in (layout.checkpoint_name(module), f"model.{unwrapped(module)}"):
        # Both readers know a text model's wrappers by either name.
        is_renamed = unwrapped(name) != unwrapped(module)
        if (is_renamed or is_garbled) and layout.renamed(f"{name}.{part}") == own:
            return str(Key(name, part))
    return key


def saved_keys(layout: Layout, keys: Iterable[str]) -> dict[str, str]:
    """For each parameter's key, the one that it is saved under. For most models that is the same.

    Where transformers has renamed a module, it is the checkpoint's name that every reader knows: vLLM finds an
    adapter's modules as it finds the checkpoint's, and PEFT puts LoRA's keys through transformers' renaming.
    """
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    if get_checkpoint_conversion_mapping(layout.config.model_type) is None:  # PEFT then renames nothing
        return {key: key for key in keys}
    return {key: _saved_key(layout, key) for key in keys}


def file_tensors(network: Network, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What PEFT's file holds for these values, which are keyed as `named_adapters`."""
    keys = saved_keys(network.layout, values)
    saved = {keys[key]: tensor.detach().cpu() for key, tensor in values.items()}
    return saved | {head: saved[embedding].clone() for head, embedding in tied_keys(network).items()}


def save_adapter(network: Network, folder: Path, tensors: Mapping[str, Tensor] | None = None) -> None:
    """Write PEFT's two files. `tensors` are the values to write, keyed as `named_adapters`; by default, its own."""
    (folder / CONFIG_FILE).write_text(json.dumps(peft_settings(network), indent=2) + "\n")
    values = named_adapters(network) if tensors is None else tensors
    save_file(file_tensors(network, values), folder / WEIGHTS_FILE, metadata={"format": "pt"})
