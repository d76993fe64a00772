"""A run's progress: a bar in a terminal, a bar and a plot in a notebook, occasional lines in a log."""

import logging
import math
import sys
import time
from collections import deque
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from loratune.report.plots import loss_plot
from loratune.runs.history import read_history, series, step_of_line
from loratune.runs.metrics import EvaluationMetrics, Metrics, StepMetrics
from loratune.system.terminal import log


def _rewards(metrics: Metrics) -> list[str]:
    """The objective's headline metrics, if it has them."""
    labels = {"reward": "reward {:.3f}", "reward_accuracy": "accuracy {:.0%}", "reward_margin": "margin {:.3f}"}
    return [label.format(metrics.of_objective[name]) for name, label in labels.items() if name in metrics.of_objective]


class Lines:
    """The first and last steps, each evaluation, and a step every `interval` seconds."""

    interval = 10.0

    def __init__(self) -> None:
        self.step = self.total = 0
        self.recent: deque[StepMetrics] = deque(maxlen=20)
        self.eval_loss: float | None = None
        self.due = -math.inf
        self.metric_names: list[str] = []  # of the config's `metrics`

    def status(self) -> str:
        if not self.recent:
            return ""
        loss = self.recent[-1].loss
        seconds = sum(step.seconds for step in self.recent)
        parts = ["skipped" if loss is None else f"loss {loss:.4f}"]
        parts += _rewards(self.recent[-1])
        if self.eval_loss is not None:
            parts.append(f"eval {self.eval_loss:.4f}")
        if seconds:
            tokens = sum(step.tokens for step in self.recent)
            seconds_left = (self.total - self.step) * seconds / len(self.recent)
            parts.append(f"{tokens / seconds:,.0f} tokens/s")
            parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        return ", ".join(parts)

    def start(self, step: int, total: int) -> None:
        self.step = step
        self.total = total
        self.due = -math.inf
        self.recent.clear()

    def record(self, metrics: Metrics) -> None:
        if isinstance(metrics, EvaluationMetrics):
            self.eval_loss = metrics.loss
            self.show_evaluation(metrics)
            return
        self.step = metrics.step
        self.recent.append(metrics)
        if time.monotonic() >= self.due or self.step == self.total:
            self.show()
            self.due = time.monotonic() + self.interval

    def show(self) -> None:
        log.info(f"Step {self.step}/{self.total}: {self.status()}")

    def show_evaluation(self, metrics: EvaluationMetrics) -> None:
        loss = "not finite" if self.eval_loss is None else f"{self.eval_loss:.4f}"
        named = [name for name in self.metric_names if name in metrics.of_objective]
        figures = [*_rewards(metrics), *(f"{name} {metrics.of_objective[name]:.3f}" for name in named)]
        log.info(", ".join([f"Step {metrics.step}/{self.total}: evaluation loss {loss}", *figures]))

    def close(self) -> None:
        """Lines hold nothing open."""


class Bar(Lines):
    interval = 0.1

    def __init__(self, console: Console) -> None:
        super().__init__()
        columns = TextColumn("Step {task.completed}/{task.total}"), BarColumn(), TextColumn("{task.description}")
        self.bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())
        self.task = self.bar.add_task("")

    def start(self, step: int, total: int) -> None:
        super().start(step, total)
        self.show()
        self.bar.start()

    def show(self) -> None:
        self.bar.update(self.task, completed=self.step, total=self.total, description=self.status(), refresh=True)

    def close(self) -> None:
        if self.bar.live.is_started:
            self.show()
            self.bar.stop()


class Notebook(Lines):
    interval = 1.0

    def __init__(self, run_dir: Path) -> None:
        super().__init__()
        self.run_dir = run_dir
        self.series: dict[str, dict[int, float]] = {}
        self.handle: Any = None

    def start(self, step: int, total: int) -> None:
        super().start(step, total)
        self.series = series([line for line in read_history(self.run_dir) if step_of_line(line) <= step])
        self.show()

    def record(self, metrics: Metrics) -> None:
        for key, values in series([metrics.to_line()]).items():
            self.series.setdefault(key, {}).update(values)
        super().record(metrics)

    def show(self) -> None:
        from IPython.display import display

        words = f"Step {self.step}/{self.total} {self.status()}"
        bar = f'<progress value="{self.step}" max="{self.total}" style="width:16em"></progress>'
        bundle = {"text/plain": words, "text/html": f"<div>{bar} {words}</div>{loss_plot(self.series)}"}
        if self.handle is None:
            self.handle = display(bundle, raw=True, display_id=True)
        else:
            self.handle.update(bundle, raw=True)

    def show_evaluation(self, metrics: EvaluationMetrics) -> None:
        self.show()

    def close(self) -> None:
        if self.handle is not None:
            self.show()


def make_progress(run_dir: Path) -> Lines:
    """The display that suits where standard error goes."""
    console = Console(stderr=True)
    if not log.isEnabledFor(logging.INFO):
        return Lines()  # which then says nothing
    if console.is_jupyter:
        return Notebook(run_dir)
    return Bar(console) if console.is_terminal and not console.is_dumb_terminal else Lines()
