"""LLaMA-Factory's keys, and its dataset_info.json."""

import json
from collections.abc import Mapping
from pathlib import Path

from loratune.config.importing import preferences, trainer
from loratune.config.importing.draft import (
    Draft,
    NoEquivalent,
    Rule,
    Setting,
    Tool,
    Value,
    as_mapping,
    as_names,
    as_number,
    is_on,
)
from loratune.config.importing.preferences import OfObjective
from loratune.config.importing.rules import Becomes, Choice, Differs, Dropped, PartOf, Refused, Switch
from loratune.config.importing.sources import (
    PROMPT_FORMAT,
    Entry,
    check_message_fields,
    check_role_names,
    hub_name,
    set_data,
)

_STAGES = ("sft", "pt", "dpo", "kto")  # pt is plain text
_PAIR_LOSSES = {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}  # the values of `pref_loss`, in the stage dpo

# For each `formatting`, the columns that it reads by default, under LLaMA-Factory's names for their roles.
_FORMATS: dict[str, dict[str, Value]] = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output"},
    "sharegpt": {"messages": "conversations"},
    "openai": {"messages": "conversations"},
}
_ROLES = {
    "prompt": "prompt",
    "query": "input",
    "response": "completion",
    "messages": "messages",
    "system": "system",
    "tools": "tools",
    "history": "history",
    "chosen": "chosen",
    "rejected": "rejected",
    "kto_tag": "label",
}
_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "function_tag": "assistant",
    "observation_tag": "tool",
    "system_tag": "system",
}


def _registry(draft: Draft) -> dict[str, Value]:
    folder = str(draft.given.get("dataset_dir", "data"))
    if folder.startswith("REMOTE:"):
        raise NoEquivalent("its dataset_info.json is on the Hub. Download it, and name its folder as `dataset_dir`.")
    path = Path(folder, "dataset_info.json")
    try:
        return as_mapping(str(path), json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or "it is not JSON"
        raise NoEquivalent(
            f"its names are defined in {path}, which cannot be read: {cause}. "
            "Run this in LLaMA-Factory's folder, or name that file's folder as `dataset_dir`."
        ) from None


def _columns(draft: Draft, name: str, info: dict[str, Value]) -> dict[str, str]:
    formatting = str(info.get("formatting", "alpaca"))
    if formatting not in _FORMATS:
        raise NoEquivalent(f"{name} has the formatting {formatting}. loratune converts {', '.join(_FORMATS)}.")
    theirs = as_mapping("columns", info.get("columns", _FORMATS[formatting]))
    if set(theirs) - set(_ROLES):
        raise NoEquivalent(f"{name} holds media, and loratune trains on text.")
    stage = draft.given["stage"]
    if bool(info.get("ranking")) != (stage == "dpo") or ("kto_tag" in theirs) != (stage == "kto"):
        raise NoEquivalent(f"{name} does not fit the stage {stage}: `ranking` is for dpo, and `kto_tag` for kto.")
    if stage == "pt":
        return {"text": str(theirs.get("prompt", "instruction"))}

    tags = as_mapping("tags", info.get("tags", {}))
    check_message_fields(tags.get("role_tag", "from"), tags.get("content_tag", "value"))
    for tag, role in _TAGS.items():
        check_role_names(role, tags.get(tag))
    unread = ("response",) if stage == "dpo" else ("chosen", "rejected")
    return {_ROLES[role]: str(column) for role, column in theirs.items() if role not in unread}


def _entry(draft: Draft, name: str) -> Entry:
    if draft.given.get("dataset_dir") == "ONLINE":
        info: dict[str, Value] = {"hf_hub_url": name}
    else:
        registry = _registry(draft)
        if name not in registry:
            raise NoEquivalent(f"dataset_info.json does not define {name}. Check its spelling.")
        info = as_mapping(name, registry[name])
    for option in ("folder", "num_samples", "script_url", "cloud_file_name"):
        if option in info:
            raise NoEquivalent(f"{name} has `{option}`, which loratune has nothing like. Save its rows as a file.")

    if "hf_hub_url" in info:
        place = hub_name(str(info["hf_hub_url"]), info.get("subset"), info.get("split"))
    elif "file_name" in info:
        place = str(Path(str(draft.given.get("dataset_dir", "data")), str(info["file_name"])))
    else:
        raise NoEquivalent(f"{name} is neither a file nor on the Hugging Face Hub. Save its rows as a file.")
    if place.endswith(".txt"):
        draft.differences["dataset"] = f"{place} is one document, where LLaMA-Factory reads one a line"
    return Entry([place], _columns(draft, name, info))


def _datasets(draft: Draft, key: str, value: Value) -> None:
    training = [_entry(draft, name) for name in as_names(value)]
    evaluation = [_entry(draft, name) for name in as_names(draft.given.get("eval_dataset"))]
    set_data(draft, key, training, evaluation)
    draft.roles = {role for entry in training for role in entry.columns}


def _max_samples(draft: Draft, key: str, value: Value) -> None:
    most = int(as_number(key, value))
    for theirs, ours in (("dataset", "max_examples"), ("eval_dataset", "max_eval_examples")):
        count = len(as_names(draft.given.get(theirs)))
        if count:
            draft.settings[ours] = Setting(str(most * count), key, f"{key} {most} x {count} data set(s)")
    draft.differences[key] = f"a data set of over {most} rows is sampled with the others, not cut to its first {most}"


def _objective_of(given: Mapping[str, Value]) -> str:
    if given.get("stage") == "dpo":
        return _PAIR_LOSSES.get(str(given.get("pref_loss")), "dpo")
    return "kto" if given.get("stage") == "kto" else "sft"


def _pref_loss(draft: Draft, key: str, value: Value) -> None:
    if draft.given["stage"] != "dpo":
        preferences.UNUSED(draft, key, value)
    elif str(value) in _PAIR_LOSSES:
        draft.folded[key] = "objective"
    else:
        raise NoEquivalent(f"loratune has no {value} loss. Write one of {', '.join(_PAIR_LOSSES)}.")


def _pref_ftx(draft: Draft, key: str, value: Value) -> None:
    if draft.objective in ("orpo", "kto"):
        preferences.OTHER_VARIANT(draft, key, value)
    else:
        OfObjective("sft_weight")(draft, key, value)


def _stage(draft: Draft, key: str, value: Value) -> None:
    if value not in _STAGES:
        raise NoEquivalent(f"loratune cannot train with {value}. It converts only {', '.join(_STAGES)}.")
    if draft.objective == "sft":
        draft.dropped[key] = "supervised training is the default"
    else:
        preferences.set_objective(draft, key)
    if value == "pt" and "packing" not in draft.given:  # which is then on
        draft.packed_by = key


def _finetuning_type(draft: Draft, key: str, value: Value) -> None:
    if value != "lora":
        raise NoEquivalent(f"{trainer.FULL_FINE_TUNING} Write `finetuning_type: lora`.")
    draft.dropped[key] = "every run trains LoRA"


def _rank(draft: Draft, key: str, value: Value) -> None:
    if "adapter_name_or_path" in draft.given:
        draft.dropped[key] = "the adapter that training starts from has its own rank and scale"
        return
    draft.settings["lora_r"] = Setting(value, key)
    if "lora_alpha" not in draft.given:
        alpha = 2 * int(as_number(key, value))
        draft.settings["lora_alpha"] = Setting(str(alpha), key, "LLaMA-Factory's default: twice the rank")


def _target(draft: Draft, key: str, value: Value) -> None:
    if "adapter_name_or_path" in draft.given:
        draft.dropped[key] = "the adapter that training starts from has its own targets"
    elif value == "all":
        trainer.every_linear_layer(draft, key, [])
    else:
        trainer.target_modules(draft, key, value)


def _starting_adapter(draft: Draft, key: str, value: Value) -> None:
    if len(as_names(value)) > 1:
        raise NoEquivalent("loratune starts from one adapter. Merge the earlier ones into the model first.")
    if draft.objective in ("dpo", "kto"):
        raise NoEquivalent(
            "LLaMA-Factory's reference is the base alone, and loratune's has this adapter. Merge it into the model "
            "first, or remove this key and add `adapter` to the converted config."
        )
    draft.settings["adapter"] = Setting(value, key)


def _add_tokens(draft: Draft, key: str, value: Value) -> None:
    trainer.add_new_tokens(draft, key, as_names(value))


def _enable_thinking(draft: Draft, key: str, value: Value) -> None:
    if is_on(value):
        draft.dropped[key] = "reasoning in the rows is trained"
    else:
        raise NoEquivalent("loratune trains the reasoning that rows hold. Remove it from them, and remove this key.")


_DEFAULTS: dict[str, Value] = {
    "stage": "sft",
    "do_train": "false",
    "finetuning_type": "lora",
    "lora_rank": "8",
    "lora_target": "all",
    "cutoff_len": "2048",
}
_OBJECTIVE_DEFAULTS = {"simpo": {"pref_beta": "0.1"}}

_RULES: dict[str, Rule] = {
    # The model and its adapter
    "finetuning_type": _finetuning_type,
    "lora_rank": _rank,
    "lora_target": _target,
    "additional_target": trainer.modules_to_save,
    "adapter_name_or_path": _starting_adapter,
    "create_new_adapter pissa_* adapter_folder": trainer.OTHER_ADAPTER,
    "quantization_bit": Choice("quantization", {"4": "nf4", "8": "int8"}),
    "quantization_method": Refused("loratune quantizes to NF4 or int8. Remove it.", neutral=("bnb", "bitsandbytes")),
    "quantization_type": Refused("loratune's 4-bit format is NF4. Remove it to use that.", neutral=("nf4",)),
    "double_quantization": Dropped("`quantization` has no options"),
    "pure_bf16": Switch("dtype", "bf16"),
    "upcast_*": Dropped("adapters and the loss are always in fp32"),
    "rope_scaling shift_attn mixture_of_depths train_from_scratch use_llama_pro": trainer.OTHER_MODEL,
    "use_fast_tokenizer": trainer.CLASSES,
    "image_* video_* audio_* freeze_vision_tower freeze_multi_modal_projector": Dropped("only text is trained"),
    # The data
    "dataset": _datasets,
    "eval_dataset": PartOf("eval_dataset"),
    "dataset_dir": PartOf("dataset"),
    "val_size": trainer.eval_fraction,
    "max_samples": _max_samples,
    "cutoff_len": Becomes("max_length"),
    "template tool_format": Differs(PROMPT_FORMAT),
    "add_tokens add_special_tokens new_special_tokens": _add_tokens,
    "resize_vocab": Dropped("the vocabulary grows with `new_tokens`"),
    "enable_thinking": _enable_thinking,
    "train_on_prompt": trainer.ALL_TOKENS,
    "mask_history": Refused("loratune trains every reply. Give the earlier ones `weight: 0`, and remove this key."),
    "default_system": Refused("loratune adds no system message. Put it into the rows, as a `system` column."),
    "disable_shuffling interleave_probs": trainer.OTHER_ORDER,
    "mix_strategy": Refused(trainer.OTHER_ORDER.reason, neutral=("concat",)),
    "streaming": trainer.STREAMING,
    "neat_packing": trainer.packing,
    "ignore_pad_token_for_loss": trainer.PADDING,
    "overwrite_cache preprocessing_* buffer_size data_shared_file_system": trainer.LOADING,
    "tokenized_path": Differs("the data is tokenized again from `dataset`, whatever that folder holds"),
    # The update
    "stage": _stage,
    "do_train": Refused("this config does not train. Convert one with `do_train: true`.", neutral=("true",)),
    "ppo_* reward_model* use_*_loss moe_aux_loss_coef": trainer.OTHER_LOSS,
    "pref_loss": _pref_loss,
    "pref_beta": OfObjective("beta"),
    "pref_ftx": _pref_ftx,
    "dpo_label_smoothing": OfObjective("label_smoothing", only=("dpo",)),
    "simpo_gamma": OfObjective("gamma"),
    "kto_chosen_weight": OfObjective("desirable_weight"),
    "kto_rejected_weight": OfObjective("undesirable_weight"),
    "pref_bco_weight": preferences.OTHER_VARIANT,
    "ld_alpha": Refused(preferences.OTHER_VARIANT.reason, neutral=("1",)),
    "ref_model*": preferences.OTHER_REFERENCE,
    "use_galore use_apollo use_badam use_adam_mini use_muon": trainer.OTHER_OPTIMIZER,
    "early_stopping_steps": trainer.RULES["early_stopping_patience"],
    # Evaluating and reporting
    "plot_loss": Dropped("report.html has the plots"),
    "do_predict predict_with_generate compute_accuracy eval_on_each_dataset": Dropped("see `loratune eval --generate`"),
    "print_param_status": trainer.LOGGING,
    # Speed and memory
    "flash_attn enable_liger_kernel use_unsloth use_v1_kernels": trainer.KERNELS,
    "disable_gradient_checkpointing use_*_gc": trainer.RECOMPUTING,
    "use_kt kt_weight_path offload_folder quantization_device_map ray_run_name ray_storage_path": trainer.PLACEMENT,
    "resources_per_worker placement_strategy ray_init_kwargs": trainer.PLACEMENT,
}

LLAMA_FACTORY = Tool(
    "LLaMA-Factory", trainer.DEFAULTS | _DEFAULTS, trainer.RULES | _RULES, _objective_of, _OBJECTIVE_DEFAULTS
)
