"""report.html: one self-contained page, made from what the run's folder holds."""

import json
from datetime import timedelta
from functools import cache
from pathlib import Path

import jinja2

from loratune.config import read_yaml
from loratune.plan.plan import Plan
from loratune.report.plots import plot
from loratune.runs.history import read_groups, read_history, read_samples, series, step_of_line
from loratune.runs.metrics import Line
from loratune.runs.record import RunRecord, read_record
from loratune.runs.written import WrittenFiles
from loratune.system.sizes import GB
from loratune.system.terminal import printable

_PLOTS = {
    "reward": "Reward",
    "eval_reward": "Evaluation reward",
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "grad_norm": "Gradient norm, before clipping",
    "learning_rate": "Learning rate",
    "tokens_per_second": "Tokens a second",
    "peak_memory_bytes": "Peak memory, GB",
}
_NOT_PLOTTED = ("tokens", "target_tokens", "seconds")


def _headline(lines: list[Line], values: dict[str, dict[int, float]]) -> dict[str, str]:
    figures = {"Steps": f"{max(map(step_of_line, lines), default=0):,}"}
    skipped = sum(bool(line.get("skipped")) for line in lines)
    if skipped:
        figures["Skipped steps"] = f"{skipped:,}"
    name = "reward" if "reward" in values else "loss"
    if name in values:
        figures[f"Last {name}"] = f"{values[name][max(values[name])]:.4f}"
    if "eval_reward" in values:
        rewards = values["eval_reward"]
        best = max(rewards, key=rewards.__getitem__)
        figures[f"Best evaluation reward, step {best:,}"] = f"{rewards[best]:.4f}"
    elif "eval_loss" in values:
        losses = values["eval_loss"]
        best = min(losses, key=losses.__getitem__)
        figures[f"Best evaluation loss, step {best:,}"] = f"{losses[best]:.4f}"
    seconds = sum(values.get("seconds", {}).values())
    if seconds:
        figures["Time in steps"] = str(timedelta(seconds=round(seconds)))
        figures["Tokens a second"] = f"{sum(values.get('tokens', {}).values()) / seconds:,.0f}"
    return figures


def _plots(values: dict[str, dict[int, float]]) -> dict[str, str]:
    """By title. An objective's own metrics follow the usual ones, under their names."""
    memory = {step: size / GB for step, size in values.get("peak_memory_bytes", {}).items()}
    values = values | {"peak_memory_bytes": memory}
    if "eval_reward" in values:
        values.pop("eval_loss", None)  # it is minus that
    titles = _PLOTS | {name: name for name in values if name not in (*_PLOTS, *_NOT_PLOTTED)}
    return {title: plot({title: values[name]}) for name, title in titles.items() if values.get(name)}


def _plan_rows(path: Path) -> list[tuple[str, str]]:
    return Plan.from_dict(json.loads(path.read_bytes())).rows() if path.exists() else []


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["text"] = printable
    return environment.from_string(Path(__file__).with_name("page.jinja").read_text(encoding="utf-8"))


def write_report(run_dir: Path) -> None:
    lines = read_history(run_dir)
    values = series(lines)
    record = read_record(run_dir) or RunRecord()
    page = _template().render(
        config=read_yaml(run_dir / "loratune.yaml"),
        headline=_headline(lines, values),
        plots=_plots(values),
        plan=_plan_rows(run_dir / "plan.json"),
        data={name: counts for name, counts in record.data.items() if counts},
        samples=read_samples(run_dir),
        groups=read_groups(run_dir),
    )
    WrittenFiles(run_dir).write("report.html", page)
