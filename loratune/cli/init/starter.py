"""`loratune init MODEL DATASET`: a commented config to start from."""

from loratune.cli.init.lines import NEXT_STEPS, as_yaml, commented
from loratune.errors import InputError
from loratune.system.terminal import log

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
        ("objective", None, "dpo for rows with chosen and rejected, else sft; or orpo, simpo, kto"),
        ("rewards", "[last_number]", "to train with grpo on sampled replies; or your own, as rewards.py:score"),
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
_OBJECTIVE_REASONS = {
    "sft": "the rows are examples to imitate",
    "dpo": "the rows are preference pairs; or orpo, simpo",
    "kto": "the rows are replies that are rated good or bad",
    "grpo": "the rows are prompts with no replies",
}
_OWN_REWARD = "rewards.py:score"


def _proposed_lines(model: str, dataset: str) -> dict[str, str]:
    """By key, the lines that the data suggests. Where it or the model cannot be read, a warning says so."""
    from loratune.cli.init.survey import find_columns, measure_lengths
    from loratune.config import make_config, resolve_objective

    config = make_config({"model": model, "dataset": dataset})
    lines = {}
    try:
        columns = find_columns(config)
        setting = f"columns: {as_yaml(columns.roles)}"
        if columns.is_guess:
            lines["columns"] = commented(setting, "a guess from the columns' names and order: check it")
            log.warning(f"The columns' roles are a guess ({setting}). Check them with `loratune preview`.")
            config = config.replace(columns=columns.roles)
        elif columns.is_only_source:
            lines["columns"] = commented(setting, "as found in the data")
        else:
            lines["columns"] = commented(f"# {setting}", "as found in the first file; each file's are found apart")
        if columns.objective == "grpo":
            lines["rewards"] = commented(
                f"rewards: [{_OWN_REWARD}]", "write it: score(prompts, completions, **columns)"
            )
            log.warning(f"The rows have no replies, so they need a reward function. Write {_OWN_REWARD}.")
            config = config.replace(rewards=[_OWN_REWARD])
        if columns.objective in _OBJECTIVE_REASONS:
            lines["objective"] = commented(f"objective: {columns.objective}", _OBJECTIVE_REASONS[columns.objective])
            config = resolve_objective(config.replace(objective=columns.objective), columns.objective == "dpo")
            rate = f"learning_rate: {config.learning_rate}"
            lines["learning_rate"] = commented(rate, f"the peak, after the warmup; the default for {columns.objective}")
        if "text" not in columns.roles:  # plain text is cut into windows, and loses nothing at any length
            lengths = measure_lengths(config)
            max_length = lengths.proposal()
            lines["max_length"] = commented(f"max_length: {max_length}", lengths.describe(max_length))
    except InputError as error:
        missing = "`max_length` is" if lines else "`columns` and `max_length` are"
        log.warning(f"{missing} not proposed. {error}")
    return lines


def _usual_line(key: str, example: str | None, comment: str) -> str:
    from loratune.config import Config

    if example:
        return commented(f"# {key}: {example}", comment)
    default = Config.model_fields[key].default
    if key == "learning_rate":  # written out, it would also hold for pairs, whose default is lower
        return commented(f"# {key}: {default}", f"{comment}; lower by default for preferences")
    if isinstance(default, list):
        default = ", ".join(default)
    return commented(f"{key}: {default}", comment)


def starter_config(model: str, dataset: str, read_data: bool = False) -> str:
    """The config's text. With `read_data`, it proposes `columns`, `objective` and `max_length`."""
    if not model.strip() or not dataset.strip():
        raise InputError("The model or the data set is empty. Write `loratune init MODEL DATASET`.")
    proposed = _proposed_lines(model, dataset) if read_data else {}
    lines = [*NEXT_STEPS, f"model: {as_yaml(model)}", f"dataset: {as_yaml(dataset)}"]
    for title, keys in _SECTIONS.items():
        lines += ["", f"# {title}"]
        for key, example, comment in keys:
            lines.append(proposed.get(key) or _usual_line(key, example, comment))
    return "\n".join(lines) + "\n"
