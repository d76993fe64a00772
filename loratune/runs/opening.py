"""`FineTuner.load`: from the name of an adapter to its weights, and the config that goes with them."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loratune.config import Config
from loratune.config.objectives import ALL_OBJECTIVE_KEYS
from loratune.errors import InputError
from loratune.model.adapters import CONFIG_FILE, SCALE_KEYS
from loratune.runs.adapter import Adapter, StoredRun, find_adapter
from loratune.runs.checkpoints import Checkpoints
from loratune.weights.source import read_json

# Decided anew for the machine that opens the run, and by the person who opens it.
_NOT_INHERITED = "strategy devices max_memory max_host_memory micro_batch_tokens trust_remote_code overwrite"
# Another adapter brings its own.
_OF_THE_ADAPTER = (
    "lora_r lora_alpha use_rslora use_dora target_modules freeze_experts modules_to_save ensure_weight_tying"
)
_OF_THE_OBJECTIVE = " ".join(["learning_rate", *ALL_OBJECTIVE_KEYS])
_OF_THE_TOKENIZER = "new_tokens chat_template chat_template_kwargs"


@dataclass(frozen=True)
class Opened:
    settings: dict[str, Any]  # config keys
    adapter: Adapter
    run: StoredRun | None  # whose config the settings are


def _without(settings: dict[str, Any], keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys.split()}


def _for_objective(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Leave out what belongs to the run's objective, where another may follow it."""
    own = settings.get("objective", "sft")
    if overrides.get("objective", "grpo" if overrides.get("rewards") else own) != own:
        return _without(settings, f"objective {_OF_THE_OBJECTIVE}")
    if own == "sft":  # pairs may come next, with their own default rate
        has_default_rate = settings.get("learning_rate") == Config.model_fields["learning_rate"].default
        return _without(settings, "objective learning_rate" if has_default_rate else "objective")
    return settings


def _of_plain_adapter(adapter: Adapter, overrides: dict[str, Any]) -> dict[str, Any]:
    if overrides.get("model"):
        return {}
    stored = read_json(adapter.folder / CONFIG_FILE)
    if not stored.get("base_model_name_or_path"):
        raise InputError(f"{adapter.location} does not name its base model. Add model=HUB_ID_OR_FOLDER.")
    return {"model": stored["base_model_name_or_path"], "revision": stored.get("revision")}


def _is_latest_of(run: StoredRun, adapter: Adapter) -> bool:
    return adapter.folder in (run.folder, Checkpoints(run.folder).newest())


def open_adapter(name: str | os.PathLike[str], overrides: dict[str, Any]) -> Opened:
    """An `adapter` among the overrides chooses other weights, to use with the config of `name`."""
    overrides = dict(overrides)
    other = overrides.pop("adapter", None)
    adapter = find_adapter(other or name)
    typed = Path(name).expanduser()
    is_runs_own = adapter.run is not None and adapter.run.folder == typed.resolve()
    opened = find_adapter(name) if other and not is_runs_own else adapter

    run = opened.run
    if run is None:
        settings = _of_plain_adapter(opened, overrides)
    else:
        settings = _for_objective(_without(run.settings(), _NOT_INHERITED), overrides)
        settings["output_dir"] = typed if typed.resolve() == run.folder else run.folder
    if adapter.run != run:
        settings = _without(settings, _OF_THE_ADAPTER)
        if adapter.tokenizer:
            settings = _without(settings, _OF_THE_TOKENIZER)
    settings |= overrides
    if overrides.get("chat_template"):
        adapter = replace(adapter, tokenizer=None)
    if any(key in overrides for key in SCALE_KEYS):
        adapter = replace(adapter, may_rescale=True)

    # Training in the run's own folder resumes or extends it. Anywhere else it starts from these weights.
    output_dir = Path(settings.get("output_dir") or "out").expanduser().resolve()
    if run is None or output_dir != run.folder or not _is_latest_of(run, adapter):
        settings["adapter"] = adapter.location
        if adapter.tokenizer and "chat_template" not in overrides:
            settings.pop("chat_template", None)  # the tokenizer has it as it was trained, whatever its file holds now
    if run is not None and output_dir != run.folder and "hub_model_id" not in overrides:
        settings.pop("hub_model_id", None)  # that repository is the first run's
    return Opened(settings, adapter, run)
