"""Axolotl's keys."""

from collections.abc import Mapping

from loratune.config.importing import axolotl_data, grpo, preferences, selection, trainer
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
from loratune.config.importing.rules import Becomes, Differs, Dropped, PartOf, Refused, Switch
from loratune.config.importing.sources import PROMPT_FORMAT

_OBJECTIVES = ("sft", "dpo", "orpo", "simpo", "kto", "grpo")  # the values of `rl`
_BETA_KEYS = ("rl_beta", "dpo_beta", "orpo_alpha")  # the first that is given counts
_SPEED_PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab")


def _objective_of(given: Mapping[str, Value]) -> str:
    name = str(given.get("rl")).lower()
    return name if name in _OBJECTIVES else "sft"


def _rl(draft: Draft, key: str, value: Value) -> None:
    if str(value).lower() not in _OBJECTIVES:
        raise NoEquivalent(f"loratune cannot train with {value}. It converts only {', '.join(_OBJECTIVES)}.")
    preferences.set_objective(draft, key)
    preferences.note_trls_supervised_term(draft, key)
    if draft.objective not in ("sft", "grpo") and not any(name in draft.given for name in _BETA_KEYS):
        draft.settings["beta"] = Setting("0.1", key, "Axolotl's default")
    if draft.objective in ("dpo", "kto", "grpo") and "lora_model_dir" in draft.given:
        draft.differences["lora_model_dir"] = "the reference has this adapter, which older versions of TRL leave out"


def _beta(draft: Draft, key: str, value: Value) -> None:
    first = next(name for name in _BETA_KEYS if name in draft.given)
    if key == first:
        OfObjective("beta")(draft, key, value)
    else:
        draft.dropped[key] = f"`{first}` takes its place"


def _grpo_beta(draft: Draft, key: str, value: Value) -> None:
    if "beta" in draft.given:
        draft.dropped[key] = "the `beta` under `trl` takes its place"
    else:
        _beta(draft, key, value)


def _grpo_section(draft: Draft, key: str, value: Value) -> None:
    """Its keys have rules of their own."""
    draft.folded[key] = "rewards"
    if "max_completion_length" not in as_mapping(key, value):
        draft.differences["max_completion_length"] = grpo.NO_LIMIT


def _dpo_loss_type(draft: Draft, key: str, value: Value) -> None:
    Refused(preferences.OTHER_VARIANT.reason, neutral=("sigmoid",))(draft, key, ",".join(as_names(value)))


def _selection(draft: Draft, key: str, value: Value) -> None:
    if draft.objective != "sft":
        draft.dropped[key] = "Axolotl does not use it with `rl`"
        return
    selection.RULES[key](draft, key, value)
    has_intervals = "eval_steps" in draft.given and "save_steps" in draft.given
    if key == "early_stopping_patience" and is_on(value) and has_intervals:
        draft.settings["load_best_model_at_end"] = Setting("true", key, "Axolotl turns it on with early stopping")


def _adapter(draft: Draft, key: str, value: Value) -> None:
    if value not in ("lora", "qlora"):
        raise NoEquivalent(f"{trainer.FULL_FINE_TUNING} Write `adapter: lora`, with `lora_r` and `lora_alpha`.")
    draft.dropped[key] = "every run trains LoRA, and `quantization` makes it QLoRA"


def _target_modules(draft: Draft, key: str, value: Value) -> None:
    """With `lora_target_linear`, Axolotl adapts every linear layer and those that are named."""
    if not is_on(draft.given.get("lora_target_linear")):
        trainer.target_modules(draft, key, value)
        return
    named = as_names(draft.given.get("lora_target_modules"))
    beyond_all_linear = [name for name in named if "lm_head" in name or "embed" in name]
    trainer.every_linear_layer(draft, "lora_target_linear", beyond_all_linear)
    draft.folded[key] = "target_modules"


def _target_linear(draft: Draft, key: str, value: Value) -> None:
    if is_on(value):
        _target_modules(draft, key, value)
    elif "lora_target_modules" in draft.given or "lora_model_dir" in draft.given:
        draft.folded[key] = "target_modules"
    else:
        raise NoEquivalent("no layer is named for the adapter. Write `lora_target_linear: true`, or list them.")


def _micro_batch_size(draft: Draft, key: str, value: Value) -> None:
    """Axolotl's `batch_size` is one device's, with accumulation."""
    if "batch_size" in draft.given:
        trainer.BatchSize(accumulation_key=None)(draft, "batch_size", draft.given["batch_size"])
        draft.folded[key] = "batch_size"
    else:
        trainer.BatchSize()(draft, key, value)


def _schedule(draft: Draft, key: str, value: Value) -> None:
    trainer.schedule(draft, key, value)
    if value != "constant" and "warmup_steps" not in draft.given and "warmup_ratio" not in draft.given:
        draft.settings["warmup_steps"] = Setting(
            "0.03", "warmup_steps", "Axolotl's default, which it caps at 100 steps"
        )


def _chat_template(draft: Draft, key: str, value: Value) -> None:
    if str(value).startswith("tokenizer_default") or "chat_template_jinja" in draft.given:
        draft.dropped[key] = "the model's own template is the default"
    else:
        draft.differences[key] = f"{PROMPT_FORMAT}. To use another, name a file or a model as `chat_template`"


def _template_text(draft: Draft, key: str, value: Value) -> None:
    draft.settings["chat_template"] = Setting(value, key)


def _special_tokens(draft: Draft, key: str, value: Value) -> None:
    tokens = as_mapping(key, value)
    added = [str(token) for token in as_list(tokens.pop("additional_special_tokens", None))]
    if added:
        trainer.add_new_tokens(draft, f"{key}.additional_special_tokens", added)
    if set(tokens) - {"pad_token"}:
        draft.differences[key] = "the tokenizer keeps its own special tokens, and a reply ends as its template ends it"
    else:
        trainer.PADDING(draft, key, value)


def _tokens(draft: Draft, key: str, value: Value) -> None:
    trainer.add_new_tokens(draft, key, [str(token) for token in as_list(value)])


def _long_rows(draft: Draft, key: str, value: Value) -> None:
    if value == "truncate":
        draft.dropped[key] = "it says what loratune does anyway"
    else:
        draft.differences[key] = "a row over `max_length` is cut short and counted, where Axolotl leaves it out"


def _plugins(draft: Draft, key: str, value: Value) -> None:
    for plugin in as_names(value):
        if not any(f"axolotl.integrations.{name}." in plugin for name in _SPEED_PLUGINS):
            raise NoEquivalent(f"loratune has nothing like {plugin}. Remove it to train without it.")
    draft.dropped[key] = "these only change speed or reporting"


def _tracker(name: str) -> Rule:
    def rule(draft: Draft, key: str, value: Value) -> None:
        if is_on(value):
            trainer.add_tracker(draft, key, name)
        trainer.TRACKER(draft, key, value)

    return rule


def _bitsandbytes_options(draft: Draft, key: str, value: Value) -> None:
    if as_mapping(key, value).get("bnb_4bit_quant_type", "nf4") != "nf4":
        raise NoEquivalent("loratune's 4-bit format is NF4. Remove `bnb_4bit_quant_type` to use it.")
    draft.dropped[key] = "`quantization` has no options"


_DEFAULTS: dict[str, Value] = {
    "adapter": "none",
    "sequence_len": "512",
    "excess_length_strategy": "drop",
    "lora_target_linear": "false",
    "micro_batch_size": "1",
    "gradient_accumulation_steps": "1",
    "lr_scheduler": "cosine",
    "num_epochs": "1",
}
_OBJECTIVE_DEFAULTS: dict[str, dict[str, Value]] = {"simpo": {"cpo_alpha": "1.0"}, "grpo": grpo.DEFAULTS}

_RULES: dict[str, Rule] = {
    # The model and its adapter
    "base_model": Becomes("model"),
    "revision_of_model": Becomes("revision"),
    "processor_type": Refused(
        "it is for images or audio, and loratune trains on text. If your data is text, remove it."
    ),
    "model_type tokenizer_type is_*_derived_model tokenizer_use_fast": trainer.CLASSES,
    "tokenizer_legacy lora_fan_in_fan_out gptq gptq_* model_quantization_config*": trainer.CLASSES,
    "tokenizer_use_mistral_common": Differs(f"mistral-common is not used: {PROMPT_FORMAT}"),
    "base_model_config tokenizer_config model_config overrides_of_model_config added_tokens_overrides": (
        trainer.OTHER_MODEL
    ),
    "unfrozen_parameters": Refused("loratune trains only the adapter. Remove it to do so."),
    "adapter": _adapter,
    "lora_model_dir": Becomes("adapter"),
    "lora_target_modules": _target_modules,
    "lora_target_linear": _target_linear,
    "peft_use_dora": Becomes("use_dora"),
    "peft_use_rslora": Becomes("use_rslora"),
    "peft_ensure_weight_tying": Becomes("ensure_weight_tying"),
    "peft peft_layer* peft_trainable_token_indices lora_*_pattern relora* jagged_*": trainer.OTHER_ADAPTER,
    "peft_init_lora_weights": Refused(trainer.OTHER_ADAPTER.reason, neutral=("true",)),
    "bnb_config_kwargs": _bitsandbytes_options,
    "quantize_moe_experts": Dropped("`quantization` covers the experts"),
    "bfloat16": Switch("dtype", "bf16"),
    "float16": Switch("dtype", "fp16"),
    "float32": Switch("dtype", "fp32"),
    "freeze_mm_modules": Dropped("only the language model is trained"),
    "resize_token_embeddings_to_32x": Dropped("it adds rows that no token uses"),
    # The data
    "datasets": axolotl_data.datasets,
    "test_datasets": PartOf("eval_dataset"),
    "val_set_size": trainer.eval_fraction,
    "sequence_len": Becomes("max_length"),
    "excess_length_strategy": _long_rows,
    "chat_template": _chat_template,
    "chat_template_jinja": _template_text,
    "special_tokens": _special_tokens,
    "tokens": _tokens,
    "eot_tokens": Dropped("the end of a turn is found in the chat template, and is trained"),
    "train_on_inputs": trainer.ALL_TOKENS,
    "default_system_message": Refused("loratune adds no system message. Put it into the rows, as a `system` column."),
    "dataset_exact_deduplication": Refused("loratune counts repeated rows, and keeps them. Remove them first."),
    "pretraining_dataset": Refused("loratune streams no data. List it under `datasets`, with `type: completion`."),
    "streaming": trainer.STREAMING,
    "sample_packing": trainer.packing,
    "sample_packing_* eval_sample_packing pad_to_sequence_len batch_flattening multipack_*": trainer.PADDING,
    "curriculum_sampling sample_packing_sequentially": trainer.OTHER_ORDER,
    "shuffle_merged_datasets": Refused(trainer.OTHER_ORDER.reason, neutral=("true",)),
    "dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset": trainer.LOADING,
    # The update
    "rl": _rl,
    "vllm ebft *reward_model use_eaft": trainer.OTHER_LOSS,
    "rl_* dpo_* orpo_* kto_* simpo_* cpo_* rpo_alpha trl": preferences.OTHER_VARIANT,
    " ".join(_BETA_KEYS): _beta,
    "dpo_loss_type": _dpo_loss_type,
    "dpo_label_smoothing": preferences.trls_label_smoothing,
    "simpo_gamma": OfObjective("gamma"),
    "cpo_alpha": OfObjective("sft_weight", only=("simpo",)),
    "kto_desirable_weight": OfObjective("desirable_weight"),
    "kto_undesirable_weight": OfObjective("undesirable_weight"),
    "rl_adapter_ref_model": preferences.OTHER_REFERENCE,
    "precompute_ref_log_probs": preferences.REFERENCE_ONCE,
    "dpo_use_liger_kernel dpo_padding_free": trainer.KERNELS,
    "micro_batch_size": _micro_batch_size,
    "batch_size": PartOf("batch_size"),
    "num_epochs": Becomes("num_train_epochs"),
    "optimizer": trainer.optimizer,
    "embedding_lr* lr_groups": trainer.OTHER_OPTIMIZER,
    "lr_scheduler": _schedule,
    "lr_quadratic_warmup cosine_*_lr_ratio": trainer.OTHER_SCHEDULE,
    # Evaluating, saving and reporting
    " ".join(selection.RULES): _selection,
    "evals_per_epoch": trainer.EVALUATING,
    "saves_per_epoch save_first_step": trainer.SAVING,
    "eval_batch_size eval_table_size eval_max_new_tokens *causal_lm_* generate_samples": Dropped(
        "evaluation gives the loss, and `loratune eval --generate` scores replies"
    ),
    "hub_model_id": Becomes("hub_model_id"),
    "auto_resume_from_checkpoints": trainer.RESUMING,
    "loss_watchdog_*": Dropped("it only aborts a run whose loss has diverged"),
    "use_wandb wandb_project": _tracker("wandb"),
    "use_mlflow": _tracker("mlflow"),
    "use_tensorboard": _tracker("tensorboard"),
    "use_comet comet_* use_otel_metrics otel_*": Dropped("loratune reports to TensorBoard, W&B and MLflow"),
    "strict gradio_* profiler_steps* include_tkps": Dropped("it is about Axolotl itself"),
    # Speed and memory
    "plugins": _plugins,
    "flash_att* *_attention flex_attn_* lora_*_kernel fused_attn_kernel gemma4_hybrid_attn_impl": trainer.KERNELS,
    "cut_cross_entropy chunked_cross_entropy* tiled_mlp* use_*kernels use_scattermoe use_sonicmoe": trainer.KERNELS,
    "experts_implementation llama4_linearized_experts": trainer.KERNELS,
    "selective_checkpointing layer_offloading gc_steps ple_cpu_offload": trainer.RECOMPUTING,
    "use_ray dp_*_size *_parallel_size expert_parallel_* sequence_parallel_degree max_memory": trainer.PLACEMENT,
    "gpu_memory_limit lora_on_cpu qlora_sharded_model_loading experimental_skip_move_to_device": trainer.PLACEMENT,
}

_GRPO_RULES: dict[str, Rule] = grpo.RULES | {
    "trl": _grpo_section,
    " ".join(_BETA_KEYS): _grpo_beta,
    "micro_batch_size": grpo.PromptsAStep(_micro_batch_size),
    "sequence_len excess_length_strategy": preferences.UNUSED,
}

AXOLOTL = Tool(
    "Axolotl",
    _DEFAULTS,
    trainer.RULES | _RULES,
    _objective_of,
    _OBJECTIVE_DEFAULTS,
    objective_rules={"grpo": _GRPO_RULES},
    objective_sections={"grpo": "trl"},
)
