"""Every config key, with its type, range and default."""

import json
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from loratune.config.functions import FUNCTION_KEYS, as_stored, function_entries
from loratune.config.objectives import ALL_OBJECTIVE_KEYS, OBJECTIVES
from loratune.system.sizes import MB, parse_size

Strategy = Literal["single", "ddp", "fsdp", "device_map", "offload"]
Quantization = Literal["none", "int8", "fp8", "nf4"]
if TYPE_CHECKING:
    ObjectiveName = str
else:
    ObjectiveName = Literal[("auto", *OBJECTIVES)]

_TEMPLATE_TAGS = ("{%", "{{")
# What a chat template is given for every chat.
_SET_FOR_TEMPLATES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "pad_token", "unk_token")
_JINJA_CONSTANTS = ("true", "false", "none")


def is_template_text(value: str) -> bool:
    """Whether a `chat_template` is the template itself, and so no path or model."""
    return any(tag in value for tag in _TEMPLATE_TAGS)


def template_variables(given: Mapping[str, Any]) -> dict[str, Any]:
    """`chat_template_kwargs`, from the config or from a row, as plain JSON values. Raises ValueError."""
    try:
        variables = json.loads(json.dumps(given, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError("write text, numbers, booleans, and lists or mappings of those") from None
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name.lower() in _JINJA_CONSTANTS:
            raise ValueError(f"{name!r} cannot be the name of a template's variable")
        if name in _SET_FOR_TEMPLATES:
            raise ValueError(f"`{name}` comes from each row or from the tokenizer, so remove it")
        if isinstance(value, str) and value.lower() in ("true", "false"):  # to a template, "false" is true
            variables[name] = value.lower() == "true"
    return variables


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


def _size(value: object) -> int:
    size = parse_size(str(value))
    if 0 < size < MB and str(value).replace(".", "").isdigit():
        raise ValueError(f"a bare number counts bytes; write a unit, as in {value}GB")
    return size


def _exact_size(size: int) -> str:
    return f"{size // MB}MB" if size % MB == 0 else f"{size}B"


def _evaluation_metric(name: str) -> str:
    """As metrics.jsonl has it. The prefix may be left out."""
    return "eval_" + name.removeprefix("eval_")


def _listed(value: object) -> object:
    if value is None or value == "none":
        return []
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    return value


Count = Annotated[int, BeforeValidator(_number), Field(ge=1)]
Interval = Literal["epoch"] | Count
Index = Annotated[int, BeforeValidator(_number), Field(ge=0)]
Positive = Annotated[float, BeforeValidator(_number), Field(gt=0)]
NotNegative = Annotated[float, BeforeValidator(_number), Field(ge=0)]
Share = Annotated[float, BeforeValidator(_number), Field(ge=0, lt=1)]
Size = Annotated[int, BeforeValidator(_size)]
Text = Annotated[str, Field(min_length=1)]
Location = Annotated[Text, AfterValidator(os.path.expanduser)]
Weight = Annotated[float, BeforeValidator(_number)]
Functions = Annotated[list[Any] | None, BeforeValidator(function_entries)]
TemplateVariables = Annotated[dict[str, Any], AfterValidator(template_variables)]


class Config(BaseModel):
    """A run's settings, validated. docs/config.md says what each key means."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: Location
    revision: Text | None = None
    trust_remote_code: bool = False
    chat_template: Location | None = None
    chat_template_kwargs: TemplateVariables | None = None

    objective: ObjectiveName = "auto"
    beta: NotNegative = 0.1  # resolve_objective has SimPO's and GRPO's defaults, and these objectives' learning rate
    gamma: NotNegative = 0.5
    label_smoothing: Annotated[NotNegative, Field(lt=0.5)] = 0
    sft_weight: NotNegative = 0
    desirable_weight: Positive = 1
    undesirable_weight: Positive = 1
    rewards: Functions = None
    reward_weights: Annotated[list[Weight], BeforeValidator(_listed)] | None = None
    num_generations: Annotated[Count, Field(ge=2)] = 8
    max_new_tokens: Count = 256
    temperature: Positive = 1

    dataset: Any = None
    eval_dataset: Any = None
    eval_fraction: Share = 0
    columns: dict[str, str] | None = None
    max_examples: Count | None = None
    max_eval_examples: Count | None = None
    max_length: Annotated[Count, Field(ge=2)] | None = None  # None: 2048, or the model's limit if lower

    lora_r: Count = 16
    lora_alpha: Positive = 32
    lora_dropout: Share = 0
    target_modules: Annotated[list[Text], BeforeValidator(_listed), Field(min_length=1)] = ["all-linear"]
    freeze_experts: bool = False
    use_rslora: bool = False
    use_dora: bool = False
    new_tokens: list[Text] = []
    modules_to_save: Annotated[list[Text], BeforeValidator(_listed)] = []
    ensure_weight_tying: bool = False
    adapter: Location | None = None

    learning_rate: Positive = 2e-4
    lr_scheduler_type: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: NotNegative = 0.03
    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    weight_decay: NotNegative = 0
    adam_beta1: Share = 0.9
    adam_beta2: Share = 0.999
    adam_epsilon: Positive = 1e-8
    max_grad_norm: NotNegative = 1
    batch_size: Count = 16
    num_train_epochs: Positive = 1
    max_steps: Count | None = None
    seed: Annotated[Index, Field(lt=2**63)] = 42

    strategy: Literal["auto"] | Strategy = "auto"
    devices: Literal["auto"] | Count | Annotated[list[Index], Field(min_length=1)] = "auto"
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    quantization: Quantization = "none"
    max_memory: Size | None = None
    max_host_memory: Size | None = None
    offload_dir: Location | None = None
    micro_batch_tokens: Literal["auto"] | Count = "auto"

    output_dir: Location = "out"
    save_steps: Interval | None = None
    eval_steps: Interval | None = None
    metrics: Functions = None
    metric_for_best_model: Annotated[Text, AfterValidator(_evaluation_metric)] = "eval_loss"
    load_best_model_at_end: bool = False
    early_stopping_patience: Count | None = None
    save_total_limit: Count = 2
    overwrite: bool = False
    sample_replies: Literal["auto"] | Index = "auto"
    report_to: Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], BeforeValidator(_listed)] = []
    hub_model_id: Text | None = None
    profile: bool = False

    @field_validator("warmup_steps")
    @classmethod
    def _whole_or_fraction(cls, value: float) -> float:
        if value > 1 and value != int(value):
            raise ValueError("write a fraction below 1, or a whole number of steps")
        return value

    @field_validator("devices", "new_tokens")
    @classmethod
    def _no_repeats(cls, value: object) -> object:
        if isinstance(value, list) and len(set(value)) < len(value):
            raise ValueError("name each one once")
        return value

    @model_validator(mode="before")
    @classmethod
    def _rewards_mean_grpo(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("rewards") and values.get("objective", "auto") == "auto":
            return values | {"objective": "grpo"}
        return values

    @model_validator(mode="after")
    def _one_evaluation_set(self) -> Self:
        if self.eval_dataset is not None and self.eval_fraction:
            raise ValueError("eval_dataset and eval_fraction both name an evaluation set. Remove one of them")
        return self

    @model_validator(mode="after")
    def _keys_fit_the_objective(self) -> Self:
        if self.objective != "auto":
            self.check_objective_keys()
        return self

    @model_validator(mode="after")
    def _sampling_keys_are_used(self) -> Self:
        """Rows never make the objective grpo, so this need not wait for them."""
        for key in OBJECTIVES["grpo"].keys:
            is_used = self.rewards or key == "beta" or (key == "max_new_tokens" and self.metrics)
            if key in self.model_fields_set and self.objective == "auto" and not is_used:
                remedy = "Add `rewards`, or remove it: `generate` and `eval` have options of their own"
                raise ValueError(f"`{key}` is for grpo. {remedy}")
        return self

    def check_objective_keys(self) -> None:
        """Raises ValueError if a key was given that this objective does not use, or that it cannot use so."""
        used = [*OBJECTIVES[self.objective].keys, *(["max_new_tokens"] if self.metrics else [])]
        for key in ALL_OBJECTIVE_KEYS:
            if key in self.model_fields_set and key not in used:
                users = ", ".join(name for name, entry in OBJECTIVES.items() if key in entry.keys)
                problem = f"`{key}` is for {users}, and {self.objective} does not use it"
                raise ValueError(f"{problem}. Remove it, or change `objective`")
        if self.beta == 0 and self.objective != "grpo":
            raise ValueError(f"`beta` must be greater than 0 for {self.objective}")
        if self.objective == "grpo" and not self.rewards:
            raise ValueError("`objective: grpo` learns from rewards. Add `rewards`, such as [file.py:function]")
        if self.rewards and self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            counts = f"`reward_weights` has {len(self.reward_weights)} numbers, and `rewards` {len(self.rewards)}"
            raise ValueError(f"{counts}. Write one weight for each function")

    def replace(self, **changes: Any) -> Self:
        """A copy with values that the caller knows to be valid."""
        return self.model_copy(update=changes)

    def storable(self) -> dict[str, Any]:
        """Plain values only: a data set that lives in memory is stored as null, and a function by its name."""
        values = dict(self)
        for key in ("dataset", "eval_dataset"):
            sources = values[key] if isinstance(values[key], list) else [values[key]]
            if not all(isinstance(source, str) for source in sources):
                values[key] = None
        for key in FUNCTION_KEYS:
            values[key] = values[key] and [as_stored(entry) for entry in values[key]]
        for key in ALL_OBJECTIVE_KEYS:
            if key not in self.model_fields_set:  # read back, its default would count as given
                values[key] = None
        for key in ("max_memory", "max_host_memory"):
            if values[key] is not None:
                values[key] = _exact_size(values[key])
        return values
