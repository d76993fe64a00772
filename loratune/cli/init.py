"""`loratune init`: a commented config to start from."""

import json
import re

from loratune.config import Config
from loratune.errors import InputError

# Each key is shown with the schema's own default, or where it has none, commented out with an example.
_SECTIONS: dict[str, list[tuple[str, str | None, str]]] = {
    "Data": [
        ("eval_fraction", "0.05", "hold out a share for evaluation; or name an eval_dataset"),
        ("columns", "{prompt: question, completion: answer}", "if the columns have other names"),
        ("max_length", "2048", "tokens an example; by default 2048, or the model's limit if lower"),
    ],
    "Adapter": [
        ("lora_r", None, "the rank"),
        ("lora_alpha", None, "the update is scaled by lora_alpha / lora_r"),
        ("target_modules", None, "or a list, such as [q_proj, v_proj]"),
    ],
    "Training": [
        ("learning_rate", None, "the peak, after the warmup"),
        ("batch_size", None, "examples a step, over all devices"),
        ("num_train_epochs", None, "or set max_steps"),
    ],
    "Hardware": [
        ("strategy", None, "or single, ddp, fsdp, device_map, offload"),
        ("quantization", None, "int8 halves the base model's memory, and nf4 quarters it"),
        ("max_memory", "24GB", "a budget for each device; by default what is free"),
    ],
    "Output": [
        ("output_dir", None, "the adapter, its checkpoints and report.html"),
        ("report_to", "[tensorboard]", "or wandb, mlflow"),
        ("hub_model_id", "me/my-adapter", "pushed, privately, when training ends"),
    ],
}


def _scalar(text: str) -> str:
    if re.fullmatch(r"[\w./~][\w./-]*", text) and text.lower() not in ("null", "~"):
        return text
    escaped = (
        json.dumps(each, ensure_ascii=False)[1:-1] if each.isprintable() else f"\\U{ord(each):08x}" for each in text
    )
    return f'"{"".join(escaped)}"'


def starter_config(model: str, dataset: str) -> str:
    if not model.strip() or not dataset.strip():
        raise InputError("The model or the data set is empty. Write `loratune init MODEL DATASET`.")
    lines = [
        "# Save this as config.yaml. Then:",
        "#   loratune preview config.yaml   shows which tokens are trained",
        "#   loratune plan config.yaml      shows how it fits this machine",
        "#   loratune train config.yaml",
        f"model: {_scalar(model)}",
        f"dataset: {_scalar(dataset)}",
    ]
    for title, keys in _SECTIONS.items():
        lines += ["", f"# {title}"]
        for key, example, comment in keys:
            default = Config.model_fields[key].default
            setting = (
                f"# {key}: {example}" if example else f"{key}: {default[0] if isinstance(default, list) else default}"
            )
            lines.append(f"{setting:<30}  # {comment}")
    return "\n".join(lines) + "\n"
