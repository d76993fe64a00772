"""What a run takes over from the adapter that it starts from, and which adapters it cannot start from."""

from typing import Any

from torch import Tensor

from loratune.config import Config
from loratune.data import load_tokenizer
from loratune.errors import InputError
from loratune.model.adapters import files
from loratune.model.adapters.files import Key
from loratune.system.downloads import find_file
from loratune.system.terminal import log
from loratune.weights.layout import unwrapped
from loratune.weights.source import read_json

_UNSUPPORTED = (
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "lora_bias",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
# Any other one, such as PiSSA, OLoRA, CorDA or LoftQ, moves a part of the base's weights into the adapter.
_INITIALIZATIONS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
SCALE_KEYS = ("lora_alpha", "use_rslora")  # trained weights can be used with other values of these


def refuse_unsupported(adapter: str, settings: dict[str, Any]) -> None:
    """Refuse an adapter that is not plain LoRA or DoRA on the base model as it is stored."""
    extras = [key for key in _UNSUPPORTED if settings.get(key)]
    if files.doubles_fused_rank(settings):
        extras = [key for key in extras if key not in ("rank_pattern", "alpha_pattern")]
    if any(
        name.rpartition(".")[2] not in (*files.STACKS, "weight") for name in settings.get("target_parameters") or ()
    ):
        extras.append("target_parameters")
    if settings.get("bias", "none") != "none":
        extras.append("bias")
    if settings.get("peft_type") != "LORA" or extras:
        raise InputError(
            f"The adapter {adapter} uses {', '.join(extras) or settings.get('peft_type')}, which loratune does "
            "not train. Merge it into its base with PEFT, and name the result as `model`."
        )
    initialization = settings.get("init_lora_weights")
    if isinstance(initialization, str) and initialization.lower() not in _INITIALIZATIONS_THAT_KEEP_THE_BASE:
        raise InputError(
            f"The adapter {adapter} was initialized with {initialization}, which changes the base model's weights, so "
            "it does not fit the unchanged model. Merge it into its base with PEFT, and name the result as `model`. "
            f"If `model` is the changed base already, set init_lora_weights to true in {files.CONFIG_FILE}."
        )


def scale_changes(config: Config, adapter: str) -> dict[str, Any]:
    """The config's values for the adapter's scale, where they are not those that it was stored with."""
    settings = files.read_settings(adapter)
    wanted = {key: getattr(config, key) for key in SCALE_KEYS if key in config.model_fields_set}
    return {key: value for key, value in wanted.items() if value != settings.get(key, False)}


def _shape_settings(config: Config, settings: dict[str, Any]) -> dict[str, Any]:
    adopted = {key: settings[peft_key] for key, peft_key in files.SHAPE_SETTINGS.items() if peft_key in settings}
    for key, value in adopted.items():
        if key in config.model_fields_set and getattr(config, key) != value:
            raise InputError(f"`{key}` is {getattr(config, key)}, and {value} in {config.adapter}. Remove `{key}`.")
    return adopted


def _targets(adapter: str, settings: dict[str, Any]) -> list[str]:
    keys = [Key.parse(key) for key in files.read_adapter(adapter, shapes_only=True)]
    if settings.get("ensure_weight_tying") and any(key.part == files.EMBEDDING_A for key in keys):
        raise InputError(
            f"The adapter {adapter} ties the embedding's factors to the head's (ensure_weight_tying), which loratune "
            "does not train. Merge it into its base with PEFT, and name the result as `model`."
        )
    modules = [key.module for key in keys if key.part in (files.LORA_A, files.EMBEDDING_A)]
    if not modules:
        raise InputError(f"The adapter {adapter} holds no LoRA weights. Name another, or remove `adapter`.")
    stacks = files.stacks_by_module(settings, modules)
    targets = []
    for module in modules:
        name = stacks.get(module, module)
        if name.endswith(".gate_up_proj") and files.doubles_fused_rank(settings):
            targets += [name.removesuffix("gate_up_proj") + half for half in ("gate_proj", "up_proj")]
        else:
            targets.append(name)
    return targets


def _adapts_experts(settings: dict[str, Any], targets: list[str]) -> bool:
    """Or a router, which may be a linear layer."""
    has_router = any(target.endswith(".gate") or "router" in target.split(".") for target in targets)
    return has_router or bool(settings.get("target_parameters"))


def _copies(adapter: str, settings: dict[str, Any]) -> dict[str, list[Tensor]]:
    """The tensors under each name of `modules_to_save`, without values. PEFT lets a name match nothing."""
    tensors = files.read_adapter(adapter, shapes_only=True)
    copies: dict[str, list[Tensor]] = {}
    for name in settings.get("modules_to_save") or ():
        for key, tensor in tensors.items():
            if f".{unwrapped(name)}." in key:
                copies.setdefault(name, []).append(tensor)
    return copies


def _table_rows(copies: dict[str, list[Tensor]]) -> int:
    """The rows of the embedding or the head among these, or 0."""
    return max((len(tensor) for tensors in copies.values() for tensor in tensors if tensor.ndim == 2), default=0)


def _tying(config: Config, settings: dict[str, Any]) -> bool:
    """For an adapter that trains a table whole. Its two tables cannot be joined or parted."""
    is_tied = files.ties_copies(settings)
    if config.ensure_weight_tying and not is_tied:
        log.warning(f"`ensure_weight_tying` has no effect: {config.adapter} does not tie its embedding and head.")
    return is_tied


def _added_tokens(config: Config, tokenizer_source: str | None, rows: int) -> list[str]:
    """What the adapter's tokenizer has beyond the model's, as far as a table of so many rows reaches."""
    if not rows or tokenizer_source is None:
        return []
    bare = config.replace(new_tokens=[], chat_template=None, adapter=None)
    tokenizer = load_tokenizer(bare, tokenizer_source)
    models_own = load_tokenizer(bare)
    if tokenizer is None or models_own is None:
        return []
    return tokenizer.convert_ids_to_tokens(list(range(len(models_own), min(len(tokenizer), rows))))


def _tokens_with_rows(config: Config, tokenizer_source: str | None, settings: dict[str, Any]) -> list[str]:
    """Those whose single rows the adapter trains."""
    ids = [token for table in files.trained_token_ids(settings).values() for token in table]
    if not ids:
        return []
    bare = config.replace(new_tokens=[], chat_template=None, adapter=None)
    tokenizer = load_tokenizer(bare, tokenizer_source) or load_tokenizer(bare)
    if tokenizer is None or max(ids) >= len(tokenizer):
        return []  # nothing says what they are, so the config must; `check_adapter` compares the ids
    return tokenizer.convert_ids_to_tokens(ids)


def _stored_template(name: str, revision: str | None = None) -> object:
    """The chat template in a folder or a Hub repository, in whatever form it is stored, or None."""
    own_file = find_file(name, "chat_template.jinja", revision)
    if own_file:
        return own_file.read_text(encoding="utf-8", errors="replace")
    tokenizer_settings = find_file(name, "tokenizer_config.json", revision)
    return read_json(tokenizer_settings).get("chat_template") if tokenizer_settings else None


def adopt_template(config: Config, tokenizer_source: str | None) -> Config:
    """The config with the chat template that an adapter was trained with, unless it names one itself."""
    if config.chat_template or tokenizer_source is None:
        return config
    template = _stored_template(tokenizer_source)
    if not template or template == _stored_template(config.model, config.revision):
        return config
    return config.replace(chat_template=tokenizer_source)


def adopt_adapter_settings(config: Config, tokenizer_source: str | None = None, may_rescale: bool = False) -> Config:
    """The config with the rank, scale, targets, whole modules and new tokens of the adapter that it starts from.

    `tokenizer_source` is the folder or Hub id with the tokenizer that the adapter was trained with, if there is one.
    With `may_rescale`, a scale that the config gives stays.
    """
    if config.adapter is None:
        return config
    settings = files.read_settings(config.adapter)
    refuse_unsupported(config.adapter, settings)
    if may_rescale:
        settings = files.rescaled(settings, scale_changes(config, config.adapter))
    changes = _shape_settings(config, settings)
    targets = _targets(config.adapter, settings)
    if "target_modules" not in config.model_fields_set:
        changes["target_modules"] = targets
    elif "freeze_experts" not in config.model_fields_set and not _adapts_experts(settings, targets):
        changes["freeze_experts"] = True  # so that the config's targets mean what they did for this adapter
    copies = _copies(config.adapter, settings)
    if copies:
        changes["modules_to_save"] = list(dict.fromkeys([*copies, *config.modules_to_save]))
    if _table_rows(copies):
        changes["ensure_weight_tying"] = _tying(config, settings)
    # The adapter's own tokens come first, so that they get the ids that they had.
    own_tokens = _tokens_with_rows(config, tokenizer_source, settings)
    own_tokens = own_tokens or _added_tokens(config, tokenizer_source, _table_rows(copies))
    new_tokens = list(dict.fromkeys([*own_tokens, *config.new_tokens]))
    if new_tokens != config.new_tokens:
        changes["new_tokens"] = new_tokens
    return config.replace(**changes)
