"""Random examples of very different lengths, and the settings that loratune and the plain loop share."""

import random
import tempfile
from typing import Any

from gpu_parts.bench import Bench
from loratune import FineTuner

Rows = list[dict[str, Any]]
IGNORED = -100
# An epsilon this large makes the update follow the gradient. Adam's usual one follows its sign, and magnifies rounding.
LEARNING_RATE = 0.1
EPSILON = 1.0


def batch_size(bench: Bench) -> int:
    return 3 if bench.tiny else 16


def _lengths(bench: Bench, longest: int) -> list[int]:
    count = batch_size(bench)
    return [3 + bench.tokens(longest) * (index + 1) // count for index in random.Random(0).sample(range(count), count)]


def _ids(length: int, draws: random.Random) -> list[int]:
    return draws.choices(range(2, 300), k=length)


def _turn(role: str, length: int, draws: random.Random) -> list[dict[str, str]]:
    return [{"role": role, "content": " ".join(f"w{token}" for token in _ids(length, draws))}]


def token_row(length: int) -> dict[str, list[int]]:
    ids = _ids(length, random.Random(length))
    return {"input_ids": ids, "labels": [IGNORED] * (length // 3) + ids[length // 3 :]}


def token_rows(bench: Bench, longest: int) -> Rows:
    """One step's examples."""
    return [token_row(length) for length in _lengths(bench, longest)]


def prompts(bench: Bench, longest: int) -> Rows:
    draws = random.Random(0)
    return [{"prompt": _turn("user", length, draws)} for length in _lengths(bench, longest)]


def pairs(bench: Bench, longest_prompt: int, steps: int = 1) -> Rows:
    """Replies are about a quarter as long as their prompts."""
    draws = random.Random(0)
    rows = []
    for length in _lengths(bench, longest_prompt) * steps:
        sides = {side: _turn("assistant", 2 + length // 4, draws) for side in ("chosen", "rejected")}
        rows.append({"prompt": _turn("user", length, draws), **sides})
    return rows


def even_share(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A reward that any two replies are unlikely to share."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) + ids[0] / 1e6 for ids in completion_ids]


def tuner(bench: Bench, model: str, **config: Any) -> FineTuner:
    """loratune, with the settings of the plain loop."""
    defaults = {
        "devices": 1,
        "dtype": bench.half,
        "output_dir": tempfile.mkdtemp(dir=bench.folder),
        "offload_dir": bench.folder / "offloaded",
        "batch_size": batch_size(bench),
        "learning_rate": LEARNING_RATE,
        "adam_epsilon": EPSILON,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "sample_replies": 0,
    }
    return FineTuner(model, **defaults | config)
