"""Every objective: its class, the rows that it trains on, and the config keys that it uses."""

from typing import Literal, NamedTuple


class ObjectiveEntry(NamedTuple):
    path: str  # "module.Class", in loratune/objectives/
    rows: Literal["supervised", "pairs", "rated", "prompts"] = "supervised"
    keys: tuple[str, ...] = ()  # giving another objective's is an error
    scoring_passes: int = 0  # forward passes over a step's tokens before it trains, for the planner's estimate


OBJECTIVES = {
    "sft": ObjectiveEntry("sft.Supervised"),
    "dpo": ObjectiveEntry("dpo.DPO", "pairs", ("beta", "label_smoothing", "sft_weight"), scoring_passes=1),
    "orpo": ObjectiveEntry("orpo.ORPO", "pairs", ("beta",)),
    "simpo": ObjectiveEntry("simpo.SimPO", "pairs", ("beta", "gamma", "label_smoothing", "sft_weight")),
    "kto": ObjectiveEntry("kto.KTO", "rated", ("beta", "desirable_weight", "undesirable_weight"), scoring_passes=3),
    "grpo": ObjectiveEntry(
        "grpo.GRPO",
        "prompts",
        ("rewards", "reward_weights", "num_generations", "max_new_tokens", "temperature", "beta"),
    ),
}
ALL_OBJECTIVE_KEYS = tuple(dict.fromkeys(key for entry in OBJECTIVES.values() for key in entry.keys))


def objective_entry(name: str) -> ObjectiveEntry:
    """Until rows have settled it, `auto` stands for supervised training."""
    return OBJECTIVES["sft" if name == "auto" else name]
