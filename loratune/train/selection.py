"""Which evaluation is a run's best, and when the run has waited long enough for a better one."""

import math

from loratune.config import Config
from loratune.config.functions import names_of
from loratune.data import Examples
from loratune.errors import InputError
from loratune.objectives import make_objective
from loratune.objectives.protocol import DESIRABLE
from loratune.runs.checkpoints import State
from loratune.runs.metrics import EvaluationMetrics

_LOSS = "eval_loss"


def _metric_names(config: Config, evaluation: Examples) -> list[str]:
    """What an evaluation of these examples will report."""
    generated = names_of(config.metrics or ())
    if evaluation.is_prompts:
        own = ["reward", *(f"rewards/{name}" for name in names_of(config.rewards or ()))]
        return [_LOSS, *(f"eval_{name}" for name in (*own, *generated))]
    objective = make_objective(config)
    means = dict.fromkeys(objective.metric_names, 0.0)
    if evaluation.desirable is not None:  # a side that has no rows has no metrics
        means[DESIRABLE] = float(evaluation.desirable.mean())
    return [_LOSS, *(f"eval_{name}" for name in (*objective.summary(means), *generated))]


def check_selection(config: Config, evaluation: Examples | None) -> None:
    """Refuse keys that choose among evaluations which the run would not make."""
    choosing = [key for key in ("early_stopping_patience", "load_best_model_at_end") if getattr(config, key)]
    if choosing and config.eval_steps is None:
        raise InputError(
            f"`{choosing[0]}` compares evaluations, and this run would evaluate only at its end. "
            "Add `eval_steps`, with a number of steps or `epoch`."
        )
    if config.metric_for_best_model != _LOSS:
        choosing.append("metric_for_best_model")
    if not choosing:
        return
    if evaluation is None:
        raise InputError(f"`{choosing[0]}` needs data to evaluate on. Add `eval_dataset` or `eval_fraction`.")
    names = _metric_names(config, evaluation)
    if config.metric_for_best_model not in names:
        raise InputError(
            f"`metric_for_best_model` is {config.metric_for_best_model}, which this run's evaluations do not report. "
            f"Write one of {', '.join(names)}."
        )


def _is_best_so_far(state: State, name: str, value: float) -> bool:
    if name == _LOSS:
        return state.best_eval_loss is None or value < state.best_eval_loss
    return state.best_metric is None or value > state.best_metric


def note_evaluation(state: State, config: Config, metrics: EvaluationMetrics) -> None:
    """The loss is better lower, and any other metric higher. A tie is no better, nor is a value that is not finite."""
    name = config.metric_for_best_model
    value = metrics.to_line().get(name)
    if metrics.loss is None or value is None or not math.isfinite(value) or not _is_best_so_far(state, name, value):
        state.evaluations_since_best += 1
        return
    state.best_step = metrics.step
    state.best_eval_loss = metrics.loss
    state.best_metric = None if name == _LOSS else value
    state.evaluations_since_best = 0


def is_out_of_patience(state: State, config: Config) -> bool:
    patience = config.early_stopping_patience
    return patience is not None and state.evaluations_since_best >= patience
