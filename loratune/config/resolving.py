"""Settling the objective, and the defaults that depend on it."""

from loratune.config.objectives import OBJECTIVES
from loratune.config.schema import Config
from loratune.errors import InputError

_PREFERENCE_LEARNING_RATE = 1e-5
_OWN_BETAS = {
    "simpo": 2.0,  # its reward is a mean over tokens, where the others' is a sum
    "grpo": 0.0,
}


def resolve_objective(config: Config, rows_are_pairs: bool) -> Config:
    """The config with `auto` settled, and each of its objective's keys set. Refuses another objective's keys."""
    if config.objective == "auto":
        config = config.replace(objective="dpo" if rows_are_pairs else "sft")
        try:
            config.check_objective_keys()
        except ValueError as error:
            raise InputError(f"These rows are trained with `objective: {config.objective}`. {error}.") from None

    entry = OBJECTIVES[config.objective]
    settings = {key: getattr(config, key) for key in entry.keys}
    if config.objective in _OWN_BETAS and "beta" not in config.model_fields_set:
        settings["beta"] = _OWN_BETAS[config.objective]
    if entry.rows != "supervised" and "learning_rate" not in config.model_fields_set:
        settings["learning_rate"] = _PREFERENCE_LEARNING_RATE
    return config.replace(**settings)
