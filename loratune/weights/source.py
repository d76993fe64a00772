"""Find a model on disk or on the Hub, and refuse what cannot be trained. Reads no weights."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from loratune.config import Config
from loratune.errors import InputError
from loratune.system.downloads import fetch_files, find_file
from loratune.weights import prequantized
from loratune.weights.published.packed import USE_UNQUANTIZED, unknown_variant
from loratune.weights.published.schemes import UnknownVariantError, read_scheme
from loratune.weights.shards import index_shards

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def read_json(path: Path) -> dict[str, Any]:
    """A model's or an adapter's JSON file, which must hold an object."""
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}). Download or copy it again.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} does not hold a JSON object. Download or copy it again.")
    return values


def _config_file(config: Config) -> Path:
    """The model's config.json. Where it has none, the error says what it is instead."""
    name = config.model
    folder = Path(name)
    is_gguf = name.lower().endswith("gguf") or (folder.is_dir() and any(folder.glob("*.gguf")))
    if folder.is_file() and not is_gguf:
        raise InputError(f"{name} is a file. `model` is the folder that holds config.json and the weights.")
    if not name.lower().endswith(".gguf"):
        path = find_file(name, "config.json", config.revision)
        if path:
            return path
    if is_gguf:
        raise InputError(f"{name} is a GGUF model, which is for inference only. {USE_UNQUANTIZED}")
    adapter = find_file(name, "adapter_config.json", config.revision)
    if adapter:
        base = read_json(adapter).get("base_model_name_or_path") or "ITS_BASE_MODEL"
        raise InputError(f"{name} is an adapter, not a model. Write `model: {base}` and `adapter: {name}`.")
    raise InputError(f"{name} has no config.json. `model` is a transformers model, as save_pretrained writes it.")


def _check_quantization(config: Config, values: dict[str, Any]) -> None:
    settings = values.get("quantization_config") or (values.get("text_config") or {}).get("quantization_config")
    try:
        scheme = read_scheme(settings or {})
    except UnknownVariantError as variant:
        raise unknown_variant(config.model, variant) from None
    if scheme:
        prequantized.check_can_become(config.model, scheme.quantization, config.quantization)


def has_text_only_class(kind: str) -> bool:
    """Whether AutoModelForCausalLM knows this model type."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _vision_language_class(kind: str) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)


def auto_class(model_config: Any) -> Any:
    """transformers' Auto class that builds the class that a checkpoint declares.

    For some vision-language models AutoModelForCausalLM builds a text-only class, whose modules have other names.
    An adapter with those names does nothing on the declared class, which is the one that servers load.
    """
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    whole_class = _vision_language_class(model_config.model_type)
    if whole_class is None:
        return AutoModelForCausalLM
    if whole_class in (model_config.architectures or ()) or not has_text_only_class(model_config.model_type):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _check_predicts_next_token(name: str, values: dict[str, Any]) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    kind = values["model_type"]
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not values.get("is_decoder")
    writes_text = has_text_only_class(kind) or _vision_language_class(kind)
    if is_encoder or values.get("is_encoder_decoder") or not writes_text:
        raise InputError(
            f"{name} ({kind}) is an encoder, an encoder-decoder or another model that is neither a causal language "
            "model nor a vision-language one. Use a causal language model, such as Llama, Qwen or Gemma."
        )


def _check_is_no_prefix_model(name: str, model_config: Any) -> None:
    """PaliGemma's kind reads a prompt in both directions, though only when it is told where the prompt ends."""
    text_config = model_config.get_text_config(decoder=True)
    if text_config is not model_config and getattr(text_config, "use_bidirectional_attention", None) is True:
        raise InputError(
            f"{name} reads its prompt in both directions, and loratune trains causal attention only. "
            "Train this model with plain PEFT."
        )


def _check_remote_code(config: Config, values: dict[str, Any]) -> None:
    name = config.model
    if "AutoModelForCausalLM" not in values.get("auto_map", {}):
        kind = values.get("model_type")
        raise InputError(f"{name} is of type {kind!r}, which this transformers does not know. Upgrade transformers.")
    if not config.trust_remote_code:
        raise InputError(f"{name} runs its own code. Read it, and if you trust it, write `trust_remote_code: true`.")


def _stored_keys(config: Config, folder: Path) -> list[str]:
    """The checkpoint's keys, from its index or its header, with no download of weights. Empty if it has none."""
    path = next((folder / file for file in WEIGHT_FILES if (folder / file).exists()), None)
    if path is None and not Path(config.model).is_dir():
        with suppress(Exception):  # whatever fails here fails again, with its cause, when the weights are fetched
            return list(huggingface_hub.get_safetensors_metadata(config.model, revision=config.revision).weight_map)
    if path is None:
        return []
    if path.suffix == ".json":
        return list(read_json(path).get("weight_map", {}))
    return list(index_shards([path]))


def read_model_config(config: Config) -> tuple[Any, bool]:
    """transformers' config, and whether the model runs its own remote code."""
    from transformers import CONFIG_MAPPING, AutoConfig

    name = config.model
    path = _config_file(config)
    values = read_json(path)
    _check_quantization(config, values)
    remote = values.get("model_type") not in CONFIG_MAPPING
    if remote:
        _check_remote_code(config, values)
    else:
        _check_predicts_next_token(name, values)
    try:
        where = name if remote else str(path.parent)
        model_config = AutoConfig.from_pretrained(where, revision=config.revision, trust_remote_code=remote)
    except Exception as error:
        raise InputError(f"transformers cannot use {name}'s config.json: {error}. Mend or download it again.") from None
    _check_is_no_prefix_model(name, model_config)
    if prequantized.stored_quantization(model_config):
        prequantized.note_quantized_modules(model_config, _stored_keys(config, path.parent))
    return model_config, remote


def fetch_weights(config: Config) -> list[Path]:
    """The checkpoint's files, downloaded if need be. safetensors is preferred."""
    name = config.model
    candidates = (find_file(name, file, config.revision) for file in WEIGHT_FILES)
    found = next(filter(None, candidates), None)
    if found is None:
        raise InputError(f"{name} holds no weights: none of {', '.join(WEIGHT_FILES)} is there. Download them.")
    if found.suffix != ".json":
        return [found]
    shards = sorted(set(read_json(found).get("weight_map", {}).values()))
    fetch_files(name, shards, config.revision)
    return [found.parent / shard for shard in shards]
