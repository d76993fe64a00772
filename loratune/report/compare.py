"""Several runs side by side: the settings that differ, and how each did. It needs no torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import cast

from loratune.config import Config
from loratune.config.functions import names_of
from loratune.config.objectives import ALL_OBJECTIVE_KEYS
from loratune.errors import InputError
from loratune.runs.history import read_history, series, step_of_line
from loratune.runs.record import RunRecord, read_record
from loratune.system.sizes import format_size

Curve = dict[int, float]  # a measure, by step

_NOT_COMPARED = ("output_dir", "overwrite")
# A file can change under one name, so what was read is compared too.
_CONTENTS = {
    "model": "model's weights",
    "adapter": "first adapter",
    "data": "training tokens",
    "evaluation data": "evaluation tokens",
    "rewards": "rewards' code",
}
# Measures of how a step ran. Any other is a result.
_OF_THE_STEP = "grad_norm learning_rate tokens target_tokens seconds tokens_per_second peak_memory_bytes"
# Keys that change what the loss means, and not only how low it gets.
_LOSS_KEYS = {"objective", *ALL_OBJECTIVE_KEYS} - {"max_new_tokens"}  # which, with no rewards, is for `metrics`
_REWARD_KEYS = ("rewards", "reward_weights", "max_new_tokens", "temperature")  # the same, of a mean reward
_ABSENT = "-"


@dataclass(frozen=True)
class Run:
    """`name` is the folder as the user gave it. `steps` is how many have been taken."""

    name: str
    record: RunRecord
    steps: int
    curves: dict[str, Curve]

    @cached_property
    def config(self) -> dict[str, object]:
        """A key that was added after the run was stored had its default."""
        return Config(model="unknown", objective="sft").storable() | self.record.config

    @property
    def final(self) -> dict[str, float]:
        """Each result's last finite value."""
        return {name: curve[max(curve)] for name, curve in self.curves.items() if name not in _OF_THE_STEP.split()}

    @property
    def best(self) -> dict[str, float]:
        """The highest evaluation by the reward, by each of `metrics`, and by `metric_for_best_model`."""
        generated = names_of(cast(list[str], self.config["metrics"] or []))
        names = [f"eval_{name}" for name in ("reward", *generated)] + [str(self.config["metric_for_best_model"])]
        return {name: max(self.curves[name].values()) for name in names if name in self.curves and name != "eval_loss"}

    @property
    def best_step(self) -> int | None:
        losses = self.curves.get("eval_loss", {})
        return min(losses, key=losses.__getitem__, default=None)

    @property
    def best_loss(self) -> float | None:
        return min(self.curves.get("eval_loss", {}).values(), default=None)

    @property
    def seconds(self) -> float:
        return sum(self.curves.get("seconds", {}).values())

    @property
    def tokens_per_second(self) -> float | None:
        return sum(self.curves.get("tokens", {}).values()) / self.seconds if self.seconds else None

    @property
    def peak_memory_bytes(self) -> int:
        return int(max(self.curves.get("peak_memory_bytes", {}).values(), default=0))


def read_run(name: str) -> Run:
    """A run that has finished, stopped or is still going."""
    folder = Path(name).expanduser()
    record = read_record(folder)
    if record is None:
        raise InputError(f"{name} is not a loratune run: it has no run.json. Name runs by their `output_dir`.")
    try:
        lines = read_history(folder)
    except OSError as error:
        raise InputError(f"Cannot read the metrics in {name}: {error.strerror}. Check their permissions.") from None
    return Run(name, record, max(map(step_of_line, lines), default=0), series(lines))


def _as_text(value: object) -> str:
    if value is None or value == []:
        return _ABSENT
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, dict | bool):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def _figure(value: float | None, form: str) -> str:
    return _ABSENT if value is None else format(value, form)


def _differ(values: Sequence[object]) -> bool:
    return any(value != values[0] for value in values)


@dataclass(frozen=True)
class Comparison:
    """Rows are by their title, with a cell for each run."""

    runs: list[Run]

    @cached_property
    def differing_keys(self) -> list[str]:
        keys = dict.fromkeys(key for run in self.runs for key in run.config if key not in _NOT_COMPARED)
        return [key for key in keys if _differ([run.config.get(key) for run in self.runs])]

    @cached_property
    def _evaluation_groups(self) -> list[list[str]]:
        """The names of the runs that have an evaluation set, by the tokens that it holds."""
        groups: dict[str, list[str]] = {}
        for run in self.runs:
            digest = run.record.contents.get("evaluation data")
            if digest:
                groups.setdefault(digest, []).append(run.name)
        return list(groups.values())

    @property
    def same_evaluation(self) -> bool:
        return len(self._evaluation_groups) <= 1

    @property
    def _differing_loss_keys(self) -> list[str]:
        if not self._are_rewarded:
            return [key for key in self.differing_keys if key in _LOSS_KEYS]
        keys = [key for key in self.differing_keys if key in _REWARD_KEYS]
        if _differ([run.record.contents.get("rewards") for run in self.runs]):
            keys.append(_CONTENTS["rewards"])
        return keys

    @property
    def _are_rewarded(self) -> bool:
        """Then an evaluation's loss is minus its mean reward."""
        return all(run.config["rewards"] for run in self.runs)

    @property
    def best_run(self) -> Run | None:
        """The run with the lowest evaluation loss, if there are several losses and they can be compared."""
        scored = [run for run in self.runs if run.best_loss is not None]
        if len(scored) < 2 or not self.same_evaluation or self._differing_loss_keys:
            return None
        return min(scored, key=lambda run: run.best_loss or 0)

    @property
    def verdict(self) -> str | None:
        best = self.best_run
        if best is None:
            return None
        if self._are_rewarded:
            reward = max(best.curves["eval_reward"].values())
            return f"The highest evaluation reward is {reward:.4f}, in {best.name} at step {best.best_step:,}."
        return f"The lowest evaluation loss is {best.best_loss:.4f}, in {best.name} at step {best.best_step:,}."

    @property
    def warnings(self) -> list[str]:
        found = []
        if not self.same_evaluation:
            groups = " | ".join(", ".join(names) for names in self._evaluation_groups)
            found.append(
                f"These runs were evaluated on different rows, or with different tokens ({groups}), so their "
                "evaluation losses cannot be compared. Score them on one file, with `loratune eval RUN_DIR FILE`."
            )
        if self._differing_loss_keys:
            keys = ", ".join(self._differing_loss_keys)
            found.append(f"These runs differ in {keys}, so their losses may be on different scales.")
        unevaluated = [run.name for run in self.runs if run.best_loss is None]
        if unevaluated:
            found.append(
                f"There is no evaluation of {', '.join(unevaluated)}. Training loss does not show overfitting."
            )
        return found

    def setting_rows(self) -> dict[str, list[str]]:
        rows = {key: [_as_text(run.config.get(key)) for run in self.runs] for key in self.differing_keys}
        for name, title in _CONTENTS.items():
            digests = [run.record.contents.get(name) for run in self.runs]
            if _differ(list(filter(None, digests))):
                rows[title] = [digest[:6] if digest else _ABSENT for digest in digests]
        return rows

    def result_rows(self) -> dict[str, list[str]]:
        runs = self.runs
        rows = {"steps": [_progress(run) for run in runs]}
        for name in self.result_names:
            rows[f"final {name}"] = [_figure(run.final.get(name), ".4f") for run in runs]
        if any(run.best_loss is not None for run in runs):
            rows["best eval_loss"] = [_figure(run.best_loss, ".4f") for run in runs]
            rows["best step"] = [_figure(run.best_step, ",") for run in runs]
        for name in dict.fromkeys(name for run in runs for name in run.best):
            rows[f"best {name}"] = [_figure(run.best.get(name), ".4f") for run in runs]
        rows["time in steps"] = [str(timedelta(seconds=round(run.seconds))) for run in runs]
        rows["tokens a second"] = [_figure(run.tokens_per_second, ",.0f") for run in runs]
        rows["peak memory"] = [format_size(run.peak_memory_bytes) if run.steps else _ABSENT for run in runs]
        return rows

    @property
    def result_names(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.final))

    def to_dict(self) -> dict[str, object]:
        """What `--json` prints."""
        return {
            "runs": [self._run_to_dict(run) for run in self.runs],
            "differing_keys": self.differing_keys,
            "same_evaluation": self.same_evaluation,
            "best_run": self.best_run and self.best_run.name,
            "warnings": self.warnings,
        }

    def _run_to_dict(self, run: Run) -> dict[str, object]:
        return {
            "run": run.name,
            "finished": run.record.finished,
            "steps": run.steps,
            "total_steps": run.record.total_steps,
            "config": {key: run.config.get(key) for key in self.differing_keys},
            "digests": run.record.contents,
            "final": run.final,
            "best": run.best,
            "best_eval_loss": run.best_loss,
            "best_step": run.best_step,
            "seconds": run.seconds,
            "tokens_per_second": run.tokens_per_second,
            "peak_memory_bytes": run.peak_memory_bytes,
        }


def _progress(run: Run) -> str:
    return f"{run.steps:,}" if run.record.finished else f"{run.steps:,} of {run.record.total_steps:,}"


def compare_runs(names: Sequence[str]) -> Comparison:
    """A name that is given twice counts once."""
    return Comparison([read_run(name) for name in dict.fromkeys(names)])
