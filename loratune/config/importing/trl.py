"""The keys of TRL's command line and scripts. They do not name the objective, so its keys give it away."""

from collections.abc import Mapping

from loratune.config.importing import grpo, preferences, trainer
from loratune.config.importing.draft import (
    Draft,
    NoEquivalent,
    Rule,
    Setting,
    Tool,
    Value,
    as_list,
    as_mapping,
    as_names,
    is_on,
)
from loratune.config.importing.preferences import OfObjective
from loratune.config.importing.rules import Becomes, Dropped, PartOf, Refused
from loratune.config.importing.sources import Entry, locate, set_data

# The values of `loss_type`.
_OBJECTIVES = {"nll": "sft", "chunked_nll": "sft", "sigmoid": "dpo", "simpo": "simpo", "kto": "kto"}
_HOW_TO_SAY = "for `trl dpo` or `trl kto`, add `loss_type: sigmoid` or `loss_type: kto` to their config"


def _objective_of(given: Mapping[str, Value]) -> str:
    if any(key in given for key in ("reward_funcs", "reward_model_name_or_path", "num_generations")):
        return "grpo"
    if "loss_type" in given:
        return _OBJECTIVES.get(",".join(as_names(given["loss_type"])), "sft")
    return "kto" if "desirable_weight" in given or "undesirable_weight" in given else "sft"


def _loss_type(draft: Draft, key: str, value: Value) -> None:
    name = ",".join(as_names(value))
    if name not in _OBJECTIVES:
        raise NoEquivalent(f"loratune cannot train with {name}. It converts only {', '.join(_OBJECTIVES)}.")
    if draft.objective == "sft":
        # Spelt out, so that a DPO config with no key of its own is refused on its pairs, not run at this rate.
        draft.settings["objective"] = Setting("sft", key, _HOW_TO_SAY)
    else:
        preferences.set_objective(draft, key)
        preferences.note_trls_supervised_term(draft, key)


def _grpo_loss_type(draft: Draft, key: str, value: Value) -> None:
    grpo.RULES[key](draft, key, value)
    draft.settings["objective"] = Setting("grpo", key, "a config for `trl rloo` has the same keys, and another loss")


def _beta(draft: Draft, key: str, value: Value) -> None:
    if draft.objective == "sft":
        raise NoEquivalent(f"several objectives have it, and TRL's configs do not name theirs: {_HOW_TO_SAY}.")
    OfObjective("beta")(draft, key, value)


def _cpo_alpha(draft: Draft, key: str, value: Value) -> None:
    if draft.objective != "simpo":
        raise NoEquivalent("of the losses of TRL's CPO trainer, loratune has only `loss_type: simpo`.")
    OfObjective("sft_weight")(draft, key, value)


def _columns(draft: Draft) -> dict[str, str]:
    text_column = draft.given.get("dataset_text_field", "text")
    return {} if text_column == "text" else {"text": str(text_column)}


def _dataset_name(draft: Draft, key: str, value: Value) -> None:
    if "datasets" in draft.given:
        draft.dropped[key] = "`datasets` takes its place"
        return

    def entry(split_key: str, split: str) -> Entry:
        arguments = {"path": value, "name": draft.given.get("dataset_config")}
        arguments["split"] = draft.given.get(split_key, split)
        return Entry(locate(as_mapping(key, arguments)), _columns(draft))

    evaluates = is_on(draft.given.get("eval_strategy"))
    evaluation = [entry("dataset_test_split", "test")] if evaluates else []
    set_data(draft, key, [entry("dataset_train_split", "train")], evaluation)


def _datasets(draft: Draft, key: str, value: Value) -> None:
    entries = []
    for item in as_list(value):
        entry = as_mapping(key, item)
        for name in entry:
            if name not in ("path", "name", "split", "data_files"):
                raise NoEquivalent(f"an entry has `{name}`, which loratune has nothing like. Remove it to read it all.")
        entries.append(Entry(locate(entry), _columns(draft)))
    set_data(draft, key, entries, [])


def _use_peft(draft: Draft, key: str, value: Value) -> None:
    if not is_on(value):
        raise NoEquivalent(f"{trainer.FULL_FINE_TUNING} Write `use_peft: true`.")
    draft.dropped[key] = "every run trains LoRA"
    if "lora_target_modules" not in draft.given:
        comment = "PEFT's default for Llama, Mistral, Qwen and Gemma; all-linear often learns more"
        draft.settings["target_modules"] = Setting(["q_proj", "v_proj"], key, comment)


def _assistant_only_loss(draft: Draft, key: str, value: Value) -> None:
    if is_on(value):
        draft.dropped[key] = "it says what loratune does anyway"
    else:
        draft.differences[key] = (
            "only a chat's replies are trained, where TRL trains all of it, and a prompt and a completion go through "
            "the chat template, where TRL joins plain ones. Plain text is trained alike"
        )


def _max_length(draft: Draft, key: str, value: Value) -> None:
    """Older versions call it `max_seq_length`."""
    if key in draft.empty:
        draft.differences[key] = "a row over `max_length` is cut short and counted, where TRL keeps it whole"
        return
    source = "max_seq_length" if "max_seq_length" in draft.given else key
    draft.settings["max_length"] = Setting(draft.given[source], source)


_DEFAULTS: dict[str, Value] = {
    "use_peft": "false",
    "lora_r": "16",
    "lora_alpha": "32",
    "lora_dropout": "0.05",
    "learning_rate": "2e-5",
    "max_length": "1024",
}
_OBJECTIVE_DEFAULTS: dict[str, dict[str, Value]] = {
    "sft": {"loss_type": "nll", "assistant_only_loss": "false"},
    "dpo": {"learning_rate": "1e-6"},
    "simpo": {"learning_rate": "1e-6", "beta": "0.1", "cpo_alpha": "1.0"},
    "kto": {"learning_rate": "1e-6", "loss_type": "kto"},
    "grpo": grpo.DEFAULTS | {"learning_rate": "1e-6", "loss_type": "dapo"},
}

_RULES: dict[str, Rule] = {
    # The model and its adapter
    "use_peft": _use_peft,
    "lora_task_type": Refused("loratune trains causal language models. Remove it.", neutral=("causal_lm",)),
    "bnb_4bit_quant_type": Refused("loratune's 4-bit format is NF4. Remove it to use that.", neutral=("nf4",)),
    "use_bnb_nested_quant bnb_4bit_quant_storage": Dropped("`quantization` has no options"),
    "model_init_kwargs": trainer.OTHER_MODEL,
    # The data
    "dataset_name": _dataset_name,
    "datasets": _datasets,
    "dataset_config dataset_train_split dataset_test_split": PartOf("dataset"),
    "dataset_text_field": PartOf("columns"),
    "test_split_size": trainer.eval_fraction,
    "streaming dataset_streaming": trainer.STREAMING,
    "max_length": _max_length,
    "max_seq_length": PartOf("max_length"),
    "truncation_mode": Refused("loratune keeps a long row's start. Remove it to do so.", neutral=("keep_start",)),
    "chat_template_path": Becomes("chat_template"),
    "eos_token": Dropped("the end of a turn is found in the chat template, and is trained"),
    "assistant_only_loss": _assistant_only_loss,
    "completion_only_loss": Refused(trainer.ALL_TOKENS.reason, neutral=("true",)),
    "packing_strategy eval_packing": trainer.PADDING,
    "shuffle_dataset": Dropped("rows are always shuffled by `seed`"),
    # The update
    "loss_type": _loss_type,
    "beta": _beta,
    "label_smoothing": preferences.trls_label_smoothing,
    "simpo_gamma": OfObjective("gamma"),
    "cpo_alpha": _cpo_alpha,
    "desirable_weight": OfObjective("desirable_weight"),
    "undesirable_weight": OfObjective("undesirable_weight"),
    "disable_dropout": PartOf("lora_dropout"),
    "loss_weights use_weighting rpo_alpha reference_free": preferences.OTHER_VARIANT,
    "ld_alpha": Refused(preferences.OTHER_VARIANT.reason, neutral=("1",)),
    "f_divergence_type": Refused(preferences.OTHER_VARIANT.reason, neutral=("reverse_kl",)),
    "sync_ref_model ref_model_* ref_adapter_name": preferences.OTHER_REFERENCE,
    "precompute_ref_*": preferences.REFERENCE_ONCE,
    "max_prompt_length max_completion_length": Refused("loratune limits only the whole, by `max_length`. Remove it."),
    "router_aux_loss_coef": trainer.OTHER_LOSS,
    "do_train": Dropped("`loratune train` trains"),
    "env": Dropped("set environment variables in the shell"),
    "ignore_bias_buffers accelerate_config": trainer.PLACEMENT,
}

_GRPO_RULES: dict[str, Rule] = grpo.RULES | {
    "loss_type": _grpo_loss_type,
    "per_device_train_batch_size": grpo.PromptsAStep(trainer.BatchSize()),
    "max_length": preferences.UNUSED,
}

TRL = Tool(
    "TRL",
    trainer.DEFAULTS | _DEFAULTS,
    trainer.RULES | _RULES,
    _objective_of,
    _OBJECTIVE_DEFAULTS,
    {"grpo": _GRPO_RULES},
)
