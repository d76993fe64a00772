"""What to write instead of a key from TrainingArguments, TRL, PEFT, Axolotl or LLaMA-Factory, or a misspelt one."""

from collections.abc import Mapping
from difflib import get_close_matches

from loratune.config.importing import TOOLS, Draft, convert, detect_tool
from loratune.config.importing.rules import Dropped, Refused
from loratune.config.schema import Config

_ADVICE = {
    "per_device_train_batch_size micro_batch_size train_batch_size gradient_accumulation_steps auto_find_batch_size": (
        "Write `batch_size`: the examples in one step over all devices (per-device size x accumulation x devices). "
        "Micro-batches are sized for you; `micro_batch_tokens` overrides that."
    ),
    "per_device_eval_batch_size eval_batch_size": "Remove it: evaluation is batched by `micro_batch_tokens`.",
    "load_in_8bit use_8bit int8 8bit llm_int8_threshold": "Write `quantization: int8`.",
    "load_in_fp8 fp8 float8": "Write `quantization: fp8`.",
    "load_in_4bit use_4bit 4bit qlora bnb_4bit_quant_type bnb_4bit_use_double_quant": "Write `quantization: nf4`.",
    "quantization_config bnb_config": "Write `quantization: int8` or `quantization: nf4`.",
    "device_map": "Remove it: the placement is chosen for you. To force one, write `strategy: device_map`.",
    "fsdp fsdp_config deepspeed": "Remove it: the placement is chosen for you. To shard, write `strategy: fsdp`.",
    "ddp_backend ddp_find_unused_parameters local_rank": "Remove it: loratune starts and joins processes itself.",
    "num_gpus num_processes n_gpu": "Write `devices`.",
    "base_model model_name model_name_or_path model_id pretrained_model_name_or_path": "Write `model`.",
    "model_revision": "Write `revision`.",
    "datasets train_dataset dataset_name train_file data_files data_path": "Write `dataset`.",
    "test_datasets validation_file val_dataset": "Write `eval_dataset`.",
    "val_set_size test_size": "Write `eval_fraction`.",
    "dataset_text_field": "Write `columns: {text: YOUR_COLUMN}`.",
    "sequence_len max_seq_length max_seq_len cutoff_len block_size": "Write `max_length`.",
    "r rank lora_rank": "Write `lora_r`.",
    "alpha": "Write `lora_alpha`.",
    "dropout": "Write `lora_dropout`.",
    "lora_target_modules lora_target_linear": "Write `target_modules` (the default is `all-linear`).",
    "peft_config lora_config": "Write its values as keys: `lora_r`, `lora_alpha`, `lora_dropout`, `target_modules`.",
    "peft_use_dora": "Write `use_dora`.",
    "peft_use_rslora": "Write `use_rslora`.",
    "lora_model_dir": "Write `adapter`.",
    "tokens special_tokens trainable_token_indices": "Write `new_tokens`: their embedding and head rows are trained.",
    "lora_modules_to_save additional_target": "Write `modules_to_save`.",
    "peft_ensure_weight_tying": "Write `ensure_weight_tying`.",
    "rl loss_type pref_loss stage": "Write `objective`: sft, dpo, orpo, simpo, kto or grpo.",
    "rl_beta dpo_beta orpo_alpha kto_beta pref_beta": "Write `beta`.",
    "simpo_gamma": "Write `gamma`, with `objective: simpo`.",
    "dpo_label_smoothing": "Write `label_smoothing`.",
    "rpo_alpha cpo_alpha pref_ftx": "Write `sft_weight`, which adds the chosen reply's supervised loss.",
    "kto_desirable_weight kto_chosen_weight": "Write `desirable_weight`.",
    "kto_undesirable_weight kto_rejected_weight": "Write `undesirable_weight`.",
    "ref_model ref_adapter_name precompute_ref_log_probs": (
        "Remove it: the reference is the base with `adapter`, and is computed once for each example."
    ),
    "max_prompt_length": "Write `max_length`, which bounds the prompt with one reply, or for grpo the prompt alone.",
    "reward_funcs reward_functions reward_fn": "Write `rewards`: functions, or their names as `file.py:function`.",
    "max_completion_length": "Write `max_new_tokens`.",
    "use_vllm vllm_mode vllm_gpu_memory_utilization": "Remove it: replies are sampled from the weights in training.",
    "compute_metrics": "Write `metrics`: functions of the generated replies, with the signature of `rewards`.",
    "lr": "Write `learning_rate`.",
    "lr_scheduler": "Write `lr_scheduler_type`.",
    "warmup_ratio": "Write `warmup_steps`: below 1 it is a fraction.",
    "optim": "Write `optimizer: adamw` or `optimizer: adamw_8bit`.",
    "epochs num_epochs": "Write `num_train_epochs`.",
    "bf16 fp16 tf32 torch_dtype mixed_precision bnb_4bit_compute_dtype": "Write `dtype`: auto, bf16, fp16 or fp32.",
    "gradient_checkpointing gradient_checkpointing_kwargs": "Remove it: layers are recomputed as far as memory needs.",
    "packing sample_packing padding_free group_by_length pad_to_sequence_len": (
        "Remove it: examples are packed wherever the model allows, and else sorted by length."
    ),
    "attn_implementation flash_attention use_liger_kernel torch_compile": "Remove it: kernels are chosen for you.",
    "assistant_only_loss completion_only_loss train_on_inputs": (
        "Remove it: only the assistant's tokens are trained. To train every token, use a `text` column."
    ),
    "eval_strategy evaluation_strategy do_eval": "Write `eval_steps`, with `eval_dataset` or `eval_fraction`.",
    "save_strategy": "Write `save_steps`, a number or `epoch`.",
    "greater_is_better": "Remove it: the loss is better lower, and any other `metric_for_best_model` higher.",
    "early_stopping early_stopping_steps patience": "Write `early_stopping_patience`.",
    "betas adam_betas": "Write `adam_beta1` and `adam_beta2`.",
    "eps adam_eps": "Write `adam_epsilon`.",
    "logging_steps logging_strategy logging_dir": "Remove it: every step is written to metrics.jsonl.",
    "resume_from_checkpoint": "Remove it: running the same command again resumes.",
    "overwrite_output_dir": "Write `overwrite: true`.",
    "push_to_hub": "Write `hub_model_id`.",
    "offload_folder": "Write `offload_dir`.",
    "wandb_project": "Write `report_to: wandb`, and set the WANDB_PROJECT environment variable.",
    "token hub_token hf_token use_auth_token": "Set the HF_TOKEN environment variable, so that no file holds it.",
    "cache_dir": "Set the HF_HOME environment variable.",
}


def _bare(key: str) -> str:
    return key.lower().replace("_", "").replace("-", "")


def _advice_from_tables(key: str) -> str | None:
    for tool in TOOLS:
        rule = tool.rule_for(key)
        if isinstance(rule, Dropped):
            return f"Remove it: {rule.reason}."
        if isinstance(rule, Refused):
            return f"It has no equivalent: {rule.reason}"
        if rule is not None:
            return f"It is a key of {tool.name}'s, whose whole configs `loratune init --from FILE` converts."
    return None


def advice_for(key: str) -> str:
    """What to write instead of `key`. A key that another tool has is never taken for a misspelling."""
    advice = {_bare(name): text for names, text in _ADVICE.items() for name in names.split()}
    advice |= {_bare(name): f"Did you mean `{name}`?" for name in Config.model_fields}
    exact = advice.get(_bare(key)) or _advice_from_tables(key)
    if exact:
        return exact
    close = get_close_matches(_bare(key), advice, n=1, cutoff=0.75)
    if close:
        return advice[close[0]]
    return f"The keys are: {', '.join(Config.model_fields)}."


def _outcome(key: str, draft: Draft) -> str | None:
    """What conversion does with one of their keys. None if it stays as it is."""
    if key in draft.problems:
        return f"cannot be converted: {draft.problems[key]}"
    ours = [name for name, setting in draft.settings.items() if setting.source == key]
    if ours == [key] and key != "batch_size" and draft.settings[key].value == draft.given[key]:
        return None
    if ours:
        return "becomes " + " and ".join(f"`{name}`" for name in ours) + "."
    if key in draft.differences:
        return f"is left out: {draft.differences[key]}."
    if key in draft.dropped:
        return f"is not needed: {draft.dropped[key]}."
    return f"goes into `{draft.folded.get(key, key)}`."


def describe_unknown_keys(given: Mapping[str, object]) -> str | None:
    """A line for each key that is not ours, or None. For another tool's whole config, a line for each that changes."""
    unknown = [key for key in given if key not in Config.model_fields]
    if not unknown:
        return None
    tool = detect_tool(given)
    if tool is None or given.get("model") is not None:
        return "\n".join(f"`{key}` is not a config key. {advice_for(key)}" for key in unknown)

    theirs = {key: value for key, value in given.items() if key != "model"}
    draft = convert(tool, theirs)
    lines = [f"This is a config for {tool.name}."]
    for key in dict.fromkeys([*theirs, *draft.problems]):
        outcome = _outcome(key, draft)
        if outcome and key not in draft.empty:
            lines.append(f"  `{key}` {outcome}")
    lines.append("Convert it in one go with `loratune init --from FILE > config.yaml`, and train on that.")
    return "\n".join(lines)
