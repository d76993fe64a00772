"""A run's metrics and sample replies so far, read back from its folder."""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from loratune.runs.metrics import Line

METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "samples.json"
GROUPS_FILE = "rewarded_replies.json"


@dataclass(frozen=True)
class Sample:
    """An example's last reply, as the data has it and as the model gives it before and after training."""

    prompt: str
    expected: str
    before: str
    after: str


def read_samples(run_dir: Path) -> list[Sample]:
    try:
        return [Sample(**values) for values in json.loads((run_dir / SAMPLES_FILE).read_bytes())]
    except (OSError, ValueError, TypeError):  # there are none, or the file is the user's own
        return []


@dataclass(frozen=True)
class RewardedReply:
    text: str
    reward: float | None  # the weighted sum
    scores: dict[str, float | None]  # by function
    extras: dict[str, str]  # what the functions gave `log_extra`


@dataclass(frozen=True)
class RewardedGroup:
    """The replies that a step sampled for one prompt."""

    step: int
    origin: str  # the prompt's row
    prompt: str
    replies: list[RewardedReply]


def groups_as_json(groups: list[RewardedGroup]) -> str:
    return json.dumps([asdict(group) for group in groups], indent=2) + "\n"


def read_groups(run_dir: Path) -> list[RewardedGroup]:
    try:
        return [
            RewardedGroup(**group | {"replies": [RewardedReply(**reply) for reply in group["replies"]]})
            for group in json.loads((run_dir / GROUPS_FILE).read_bytes())
        ]
    except (OSError, ValueError, TypeError, KeyError):  # there are none, or the file is the user's own
        return []


def read_history(run_dir: Path) -> list[Line]:
    """The whole lines. The run may be writing, or may have died, in the middle of the last one."""
    path = run_dir / METRICS_FILE
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            line = json.loads(text)
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                lines.append(line)
    return lines


def step_of_line(line: Line) -> int:
    return int(line["step"] or 0)


def latest(lines: list[Line]) -> Line:
    """The last value of each metric."""
    return {name: value for line in lines for name, value in line.items() if name != "skipped"}


def measures(line: Line) -> dict[str, float]:
    """A line's finite numbers, with its speed and without its step."""
    found: dict[str, float] = {}
    for name, value in line.items():
        if name not in ("step", "skipped") and isinstance(value, int | float) and math.isfinite(value):
            found[name] = value
    if found.get("seconds") and "tokens" in found:
        found["tokens_per_second"] = found["tokens"] / found["seconds"]
    return found


def series(lines: list[Line]) -> dict[str, dict[int, float]]:
    """Each measure by step. Of a step that was run twice, the later line counts."""
    found: dict[str, dict[int, float]] = {}
    for line in lines:
        for name, value in measures(line).items():
            found.setdefault(name, {})[step_of_line(line)] = value
    return found
