"""The model card. It is published, so it names no local path and no data."""

import re
from pathlib import Path

import yaml

from loratune import __version__
from loratune.config import Config
from loratune.config.functions import names_of
from loratune.config.objectives import objective_entry
from loratune.runs.metrics import Line

_SETTINGS = (
    "lora_r lora_alpha lora_dropout use_rslora use_dora quantization learning_rate lr_scheduler_type warmup_steps "
    "optimizer weight_decay batch_size max_length seed"
)
_RESULTS = {
    "step": "Steps",
    "loss": "Loss at the last step",
    "reward_accuracy": "Reward accuracy at the last step",
    "reward_margin": "Reward margin at the last step",
    "reward": "Reward at the last step",
    "eval_loss": "Evaluation loss",
    "eval_reward": "Evaluation reward",
    "eval_reward_accuracy": "Evaluation reward accuracy",
    "eval_reward_margin": "Evaluation reward margin",
    "eval_reward_chosen": "Evaluation reward, chosen replies",
    "eval_reward_rejected": "Evaluation reward, rejected replies",
    "eval_logprob_chosen": "Evaluation log-probability, chosen replies",
    "eval_logprob_rejected": "Evaluation log-probability, rejected replies",
}


def hub_name(model: str) -> str | None:
    """The model's Hub id, or None for a local folder. A folder in the download cache still says its id."""
    cached = re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?$", model)
    if cached:
        return "/".join(cached.groups())
    return model if re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model) and not Path(model).exists() else None


def _usage(config: Config, base: str | None, auto_class: str) -> str:
    # Values are quoted by repr, so that none can leave its string or the code block.
    options = ""
    if base and config.revision:
        options += f", revision={config.revision!r}"
    if config.trust_remote_code:
        options += ", trust_remote_code=True"
    resize = [
        "if len(tokenizer) > model.get_input_embeddings().num_embeddings:  # the adapter adds tokens",
        "    model.resize_token_embeddings(len(tokenizer))",
    ]
    return "\n".join(
        [
            "from peft import PeftModel",
            f"from transformers import {auto_class}, AutoTokenizer\n",
            f"adapter = {config.hub_model_id or 'THIS_FOLDER_OR_REPOSITORY'!r}",
            "tokenizer = AutoTokenizer.from_pretrained(adapter)",
            f"model = {auto_class}.from_pretrained({base or 'THE_BASE_MODEL'!r}{options})",
            *(resize if config.new_tokens else []),
            "model = PeftModel.from_pretrained(model, adapter)",
        ]
    )


def _training(config: Config, metrics: Line) -> str:
    rows: dict[str, object] = {}
    generated = {f"eval_{name}": f"Evaluation `{name}`" for name in names_of(config.metrics or ())}
    for key, label in (_RESULTS | generated).items():
        value = metrics.get(key)
        if value is not None:
            rows[label] = round(value, 4)
    keys = ["objective", *objective_entry(config.objective).keys, *_SETTINGS.split()]
    rows |= {f"`{key}`": getattr(config, key) for key in keys}
    if config.rewards:
        rows["`rewards`"] = ", ".join(f"`{name}`" for name in names_of(config.rewards))  # without their files
    table = "".join(f"| {name} | {value} |\n" for name, value in rows.items() if value is not None)
    return f"\n## Training\n\n| | |\n|---|---|\n{table}"


def model_card(config: Config, metrics: Line | None, auto_class: str = "AutoModelForCausalLM") -> str:
    """With no `metrics`, for weights that are not a run's result, it says nothing of their training."""
    base = hub_name(config.model)
    header: dict[str, object] = {"library_name": "peft", "pipeline_tag": "text-generation"}
    if base:
        header["base_model"] = base
    header["tags"] = ["lora", "loratune"]
    verb = "Published" if metrics is None else "Trained"
    training = "" if metrics is None else _training(config, metrics)
    return f"""---
{yaml.safe_dump(header, sort_keys=False)}---

# A LoRA adapter for {base or "a local model"}

{verb} with loratune {__version__}. It is a standard PEFT adapter, and the base model's licence applies to it.

## Use

```python
{_usage(config, base, auto_class)}
```
{training}"""
