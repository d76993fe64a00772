"""The keys that choose the best evaluation and stop early."""

from loratune.config.importing.draft import Draft, NoEquivalent, Rule, Setting, Value, is_on
from loratune.config.importing.rules import Switch

_METRICS = {
    "loss": "eval_loss",
    "reward": "reward",
    "rewards/accuracies": "reward_accuracy",
    "rewards/margins": "reward_margin",
    "rewards/chosen": "reward_chosen",
    "logps/chosen": "logprob_chosen",
}


def _patience(draft: Draft, key: str, value: Value) -> None:
    if is_on(value):
        draft.settings["early_stopping_patience"] = Setting(value, key)
    else:
        draft.dropped[key] = "it is off"


def _metric(draft: Draft, key: str, value: Value) -> None:
    name = str(value).removeprefix("eval_")
    if name not in _METRICS:
        raise NoEquivalent(f"loratune's evaluations have no {value}. Write one of {', '.join(_METRICS)}.")
    draft.settings["metric_for_best_model"] = Setting(_METRICS[name], key)


def _greater_is_better(draft: Draft, key: str, value: Value) -> None:
    is_loss = str(draft.given.get("metric_for_best_model", "loss")).endswith("loss")
    if is_on(value) == is_loss:
        raise NoEquivalent("loratune takes the loss as better lower, and any other metric higher. Remove it.")
    draft.dropped[key] = "it says what loratune does anyway"


def check_intervals(draft: Draft) -> None:
    """Once evaluations decide the result, how often they come does too."""
    values = draft.values()
    for ours in ("early_stopping_patience", "load_best_model_at_end"):
        if ours not in values:
            continue
        key = draft.settings[ours].source
        if "eval_steps" not in values:
            draft.problems[key] = "it needs evaluations each epoch, or every whole number of `eval_steps`. Write one."
        elif values["eval_steps"] != values.get("save_steps"):
            draft.differences[key] = "any evaluation can be the best, where they choose among the saved steps"


RULES: dict[str, Rule] = {
    "early_stopping_patience": _patience,
    "load_best_model_at_end": Switch("load_best_model_at_end", "true"),
    "metric_for_best_model": _metric,
    "greater_is_better": _greater_is_better,
}
