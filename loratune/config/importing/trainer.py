"""The keys of transformers' TrainingArguments and PEFT, which all three tools share or copy."""

import math
import re
from dataclasses import dataclass

from loratune.config.importing import preferences, selection
from loratune.config.importing.draft import Draft, NoEquivalent, Rule, Setting, Value, as_names, as_number, is_on
from loratune.config.importing.rules import Becomes, Choice, Differs, Dropped, PartOf, Refused, Switch, schema_accepts

KERNELS = Dropped("kernels are chosen for you")
PLACEMENT = Dropped("the placement is chosen for you, as `loratune plan` shows")
RECOMPUTING = Dropped("layers are recomputed or offloaded as far as memory needs")
LOADING = Dropped("data is tokenized once, into loratune's own cache")
PADDING = Dropped("loratune lays out its own batches, and never trains on padding")
LOGGING = Dropped("every step is written to metrics.jsonl")
TRACKER = Dropped("trackers are set up by their own environment variables")
SECRET = Dropped("tokens come from the environment, such as HF_TOKEN, so that no file holds them")
RESUMING = Dropped("running the same command again resumes")
CLASSES = Dropped("the model's own files name its classes")
OTHER_LOSS = Refused("loratune has no such loss. Remove it to train with plain cross-entropy.")
OTHER_OPTIMIZER = Refused("loratune trains with AdamW, at one learning rate. Remove it to do so.")
OTHER_SCHEDULE = Refused("loratune's schedules are cosine, linear and constant, with no options. Remove it.")
OTHER_ADAPTER = Refused("loratune trains plain LoRA, rsLoRA or DoRA, of one rank. Remove it to do so.")
OTHER_MODEL = Refused("loratune trains the model as its files define it. Remove it, or save the changed model.")
OTHER_ORDER = Refused("loratune shuffles all rows together by `seed`. Remove it to do so.")
ALL_TOKENS = Refused("loratune trains replies only. Remove it, or render the chats into a `text` column.")
STREAMING = Differs("the data is downloaded whole and shuffled, not streamed")
FULL_FINE_TUNING = "this is not a LoRA config, and loratune trains only LoRA adapters."

_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_ADAMW = "adamw adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused paged_adamw_32bit"
_ADAMW_8BIT = "adamw_8bit adamw_bnb_8bit adamw_torch_8bit paged_adamw_8bit"
_OPTIMIZERS = dict.fromkeys(_ADAMW.split(), "adamw") | dict.fromkeys(_ADAMW_8BIT.split(), "adamw_8bit")
_DTYPES = {"auto": "auto", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_TRACKERS = ("tensorboard", "wandb", "mlflow")
_DEVICE_COUNTS = ("ray_num_workers", "num_processes", "world_size")
_WHOLE_MODULES = "embed|^wte$|lm_head|^output|norm|^ln_"
_EXPERTS = r"(\w+\.)?experts\.(gate_up|down)_proj"
_SHARDING = ("fsdp", "fsdp_config", "deepspeed")


@dataclass(frozen=True)
class BatchSize:
    """The rule for the batch of one device. Ours is over all devices, whose number their configs seldom hold."""

    accumulation_key: str | None = "gradient_accumulation_steps"

    def __call__(self, draft: Draft, key: str, value: Value) -> None:
        factors = {key: int(as_number(key, value))}
        if self.accumulation_key:
            factors[self.accumulation_key] = int(as_number(self.accumulation_key, draft.given[self.accumulation_key]))
        stated = [int(as_number(name, draft.given[name])) for name in _DEVICE_COUNTS if name in draft.given]
        devices = draft.devices or max(stated, default=0)
        if not devices and any(is_on(draft.given.get(name)) for name in _SHARDING):
            draft.differences[key] = "this config is for several devices, and `batch_size` is for one. Pass --devices"
        factors["--devices"] = devices or 1
        comment = " x ".join(f"{name} {factor}" for name, factor in factors.items())
        draft.settings["batch_size"] = Setting(str(math.prod(factors.values())), key, comment)


def schedule(draft: Draft, key: str, value: Value) -> None:
    """The schedule, and the warmup that goes with it."""
    Choice("lr_scheduler_type", _SCHEDULES)(draft, key, value)
    if str(value).lower() == "constant":
        draft.settings["warmup_steps"] = Setting("0", key, "their constant schedule has no warmup")
        return
    source = next((name for name in ("warmup_steps", "warmup_ratio") if is_on(draft.given.get(name))), None)
    if source is None:
        draft.settings["warmup_steps"] = Setting("0", "warmup_steps")
    elif source == "warmup_ratio" and as_number(source, draft.given[source]) >= 1:
        raise NoEquivalent("`warmup_ratio` leaves no step after the warmup. Write a fraction below 1.")
    else:
        draft.settings["warmup_steps"] = Setting(draft.given[source], source)


def optimizer(draft: Draft, key: str, value: Value) -> None:
    if value == "adamw_torch_4bit":
        draft.differences[key] = "AdamW's state has 8 bits, not 4"
        value = "adamw_8bit"
    Choice("optimizer", _OPTIMIZERS)(draft, key, value)


def target_modules(draft: Draft, key: str, value: Value) -> None:
    names = as_names(value)
    if not all(re.fullmatch(r"[\w.-]+", name) for name in names):
        raise NoEquivalent(
            "loratune takes names, not patterns. List them, as in [q_proj, v_proj], or write all-linear."
        )
    stacks = as_names(draft.given.get("lora_target_parameters"))
    draft.settings["target_modules"] = Setting([*names, *stacks], key)


def every_linear_layer(draft: Draft, key: str, others: list[str]) -> None:
    """Axolotl and LLaMA-Factory list the model's linear layers by name, which is not quite PEFT's all-linear."""
    comment = f"unlike {key}, it adapts every expert and router too, unless `freeze_experts: true`"
    draft.settings["target_modules"] = Setting(["all-linear", *others], key, comment)


def _target_parameters(draft: Draft, key: str, value: Value) -> None:
    """`target_modules` takes them up."""
    modules = as_names(draft.given.get("lora_target_modules"))
    beside_a_list = modules and "all-linear" not in modules and not is_on(draft.given.get("lora_target_linear"))
    if not is_on(value):
        draft.dropped[key] = "it is off"
    elif beside_a_list and all(re.fullmatch(_EXPERTS, name) for name in as_names(value)):
        draft.folded[key] = "target_modules"
    else:
        raise NoEquivalent(
            "it converts only as experts.gate_up_proj and experts.down_proj, beside a list of `lora_target_modules`. "
            "Write it so, or remove it and name the experts in the converted `target_modules`."
        )


def modules_to_save(draft: Draft, key: str, value: Value) -> None:
    names = as_names(value)
    for name in names:
        if not re.search(_WHOLE_MODULES, name.rpartition(".")[2]):
            raise NoEquivalent(f"loratune trains only the embedding, the head and norms whole. Remove {name} from it.")
    draft.settings["modules_to_save"] = Setting(list(names), key)


def eval_fraction(draft: Draft, key: str, value: Value) -> None:
    if as_number(key, value) >= 1:
        raise NoEquivalent("loratune holds out a share of the rows, not a count. Write a fraction below 1.")
    if is_on(value):
        draft.settings["eval_fraction"] = Setting(value, key, "the rows held out are others")
    else:
        draft.dropped[key] = "it is off"


def packing(draft: Draft, key: str, value: Value) -> None:
    draft.dropped[key] = "examples are packed wherever the model allows, and never see each other"
    if is_on(value) and draft.objective == "sft":  # they pack nothing else
        draft.packed_by = key


@dataclass(frozen=True)
class Interval:
    """How often to evaluate or save. What loratune cannot say is dropped, unless `selection` finds that it matters."""

    ours: str
    strategy_key: str
    otherwise: str

    def __call__(self, draft: Draft, key: str, value: Value) -> None:
        strategy = draft.given.get(self.strategy_key, "steps")
        wanted = draft.given.get(self.ours) if strategy == "steps" else strategy
        if key.endswith("_per_epoch"):
            wanted = "epoch" if value == "1" else None
        if wanted is not None and schema_accepts(self.ours, wanted):
            draft.settings[self.ours] = Setting(wanted, key)
            draft.folded[key] = self.ours
        else:
            draft.dropped[key] = f"{self.otherwise}, unless `{self.ours}` gives a number of steps or `epoch`"


EVALUATING = Interval("eval_steps", "eval_strategy", "evaluation comes at the end")
SAVING = Interval("save_steps", "save_strategy", "a checkpoint is saved about every ten minutes")


def add_tracker(draft: Draft, key: str, name: str) -> None:
    earlier = as_names(draft.values().get("report_to"))
    draft.settings["report_to"] = Setting(list(dict.fromkeys([*earlier, name])), key)
    draft.folded[key] = "report_to"


def add_new_tokens(draft: Draft, key: str, tokens: list[str]) -> None:
    earlier = as_names(draft.values().get("new_tokens"))
    draft.settings["new_tokens"] = Setting(list(dict.fromkeys([*earlier, *tokens])), key)
    if not any(is_on(draft.given.get(name)) for name in ("lora_modules_to_save", "additional_target")):
        draft.differences[key] = "the new tokens' rows of the embedding and the head are trained, and no other rows"
    else:
        draft.differences[key] = "a new token's rows start as the average of the others, and are trained in both tables"


def _report_to(draft: Draft, key: str, value: Value) -> None:
    names = as_names(value)
    for name in names:
        if name in _TRACKERS:
            add_tracker(draft, key, name)
    if not set(names) <= set(_TRACKERS):
        draft.dropped[key] = f"loratune reports only to {', '.join(_TRACKERS)}, where they are named"


def _max_steps(draft: Draft, key: str, value: Value) -> None:
    if as_number(key, value) > 0:
        draft.settings["max_steps"] = Setting(value, key)
    else:
        draft.dropped[key] = "it is off"


def _bf16(draft: Draft, key: str, value: Value) -> None:
    if value == "auto":
        draft.dropped[key] = "`dtype` is auto by default"
    else:
        Switch("dtype", "bf16")(draft, key, value)


def _dtype(draft: Draft, key: str, value: Value) -> None:
    """The weights' dtype. Mixed precision, where it is on, decides what the products are in."""
    if is_on(draft.given.get("bf16")) or is_on(draft.given.get("fp16")):
        draft.folded[key] = "dtype"
    else:
        Choice("dtype", _DTYPES)(draft, key, value)


def _hub_model_id(draft: Draft, key: str, value: Value) -> None:
    if is_on(draft.given.get("push_to_hub")):
        draft.settings["hub_model_id"] = Setting(value, key, "pushed privately")
    else:
        draft.dropped[key] = "`push_to_hub` is off, and here this key alone would push"


DEFAULTS: dict[str, Value] = {
    "per_device_train_batch_size": "8",
    "gradient_accumulation_steps": "1",
    "learning_rate": "5e-5",
    "num_train_epochs": "3",
    "lr_scheduler_type": "linear",
}

RULES: dict[str, Rule] = {
    # The model and its adapter
    "model_name_or_path": Becomes("model"),
    "model_revision": Becomes("revision"),
    "trust_remote_code": Becomes("trust_remote_code"),
    "chat_template_kwargs": Becomes("chat_template_kwargs"),
    "lora_r": Becomes("lora_r"),
    "lora_alpha": Becomes("lora_alpha"),
    "lora_dropout": preferences.lora_dropout,
    "lora_target_modules": target_modules,
    "lora_modules_to_save": modules_to_save,
    "use_rslora": Becomes("use_rslora"),
    "use_dora": Becomes("use_dora"),
    "lora_target_parameters": _target_parameters,
    "load_in_8bit": Switch("quantization", "int8"),
    "load_in_4bit": Switch("quantization", "nf4"),
    "bf16": _bf16,
    "fp16": Switch("dtype", "fp16"),
    "dtype torch_dtype": _dtype,
    "fp8": Refused(
        "loratune's FP8 stores the weights in 8 bits too. Remove it, and add `quantization: fp8` afterwards."
    ),
    # The update
    "per_device_train_batch_size": BatchSize(),
    "gradient_accumulation_steps " + " ".join(_DEVICE_COUNTS): PartOf("batch_size"),
    "learning_rate": Becomes("learning_rate"),
    "lr_scheduler_type": schedule,
    "warmup_steps warmup_ratio": PartOf("warmup_steps"),
    "lr_scheduler_kwargs": OTHER_SCHEDULE,
    "optim": optimizer,
    "optim_args optim_target_modules loraplus_lr_ratio": OTHER_OPTIMIZER,
    "weight_decay": Becomes("weight_decay"),
    "max_grad_norm": Becomes("max_grad_norm"),
    "adam_beta1": Becomes("adam_beta1"),
    "adam_beta2": Becomes("adam_beta2"),
    "adam_epsilon": Becomes("adam_epsilon"),
    "num_train_epochs": Becomes("num_train_epochs"),
    "max_steps": _max_steps,
    "seed": Becomes("seed"),
    "data_seed": Dropped("`seed` orders the data too"),
    "label_smoothing_factor": OTHER_LOSS,
    "neftune_noise_alpha": Refused("loratune adds no noise to embeddings. Remove it to train without."),
    "group_by_length": Differs("a step's examples are picked at random, not by length"),
    "train_sampling_strategy": Refused(OTHER_ORDER.reason, neutral=("random",)),
    "average_tokens_across_devices": Refused(
        "a step's loss is the mean over its tokens. Remove it.", neutral=("true",)
    ),
    "packing": packing,
    # Evaluating, saving and reporting
    "output_dir": Becomes("output_dir"),
    "eval_steps eval_strategy evaluation_strategy": EVALUATING,
    "save_steps save_strategy": SAVING,
    "save_total_limit": Becomes("save_total_limit"),
    **selection.RULES,
    "report_to": _report_to,
    "hub_model_id": _hub_model_id,
    "push_to_hub hub_strategy hub_private_repo hub_always_push hub_revision": Dropped(
        "`hub_model_id` pushes at the end"
    ),
    "overwrite_output_dir": Dropped("a run resumes by default. To start again, pass overwrite=true"),
    "resume_from_checkpoint ignore_data_skip": RESUMING,
    "save_only_model save_safetensors save_on_each_node": Dropped("checkpoints are safetensors, and always resume"),
    "per_device_eval_batch_size eval_accumulation_steps eval_on_start eval_delay do_eval prediction_loss_only": Dropped(
        "evaluation runs whenever there is data for it, in batches that are sized for you"
    ),
    "logging_* log_level* log_on_each_node disable_tqdm include_*tokens* skip_memory_metrics debug": LOGGING,
    "run_name project wandb_* swanlab_* use_swanlab trackio_* use_trackio mlflow_*": TRACKER,
    "token hub_token *_hub_token hf_use_auth_token": SECRET,
    "cache_dir": Dropped("HF_HOME says where downloads go"),
    # Speed and memory
    "attn_implementation tf32 torch_compile* use_liger_kernel liger_* use_cache *_full_eval": KERNELS,
    "gradient_checkpointing* activation_checkpointing* activation_offloading torch_empty_cache_steps": RECOMPUTING,
    "fsdp* deepspeed ddp ddp_* local_rank device_map low_cpu_mem_usage use_cpu auto_find_batch_size": PLACEMENT,
    "accelerator_config parallelism_config": PLACEMENT,
    "dataloader_* dataset_num_proc remove_unused_columns": LOADING,
    "dataloader_drop_last": Differs("an epoch's last, smaller step is trained too"),
    "pad_to_multiple_of padding_free pad_token": PADDING,
}
