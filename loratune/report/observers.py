"""Everything that watches a run from the calling process."""

import math
import time
from pathlib import Path
from typing import Protocol

from loratune.config import Config
from loratune.config.functions import names_of
from loratune.report.no_signal import NoSignal
from loratune.report.page import write_report
from loratune.report.progress import make_progress
from loratune.report.trackers import Tracker
from loratune.runs.metrics import Metrics
from loratune.system.terminal import log

_REPORT_SECONDS = 30


class Observer(Protocol):
    def start(self, step: int, total: int) -> None:
        """`step` steps are done already. Called again after a restart."""

    def record(self, metrics: Metrics) -> None:
        """A step or an evaluation has ended."""

    def close(self) -> None: ...


class ReportRefresher:
    """Rewrites report.html now and then, and at the end."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.due = -math.inf
        self.started = False
        self.warned = False

    def _write(self) -> None:
        began = time.monotonic()
        try:
            write_report(self.run_dir)
        except Exception as error:  # a page is not worth a run
            if not self.warned:
                log.warning(
                    f"Cannot refresh report.html: {error}. Training goes on, and metrics.jsonl has the figures."
                )
            self.warned = True
        now = time.monotonic()
        self.due = now + max(_REPORT_SECONDS, 100 * (now - began))  # a long history takes at most 1% of the time

    def start(self, step: int, total: int) -> None:
        self.started = True

    def record(self, metrics: Metrics) -> None:
        if time.monotonic() >= self.due:
            self._write()

    def close(self) -> None:
        if self.started:
            self._write()


def make_observers(config: Config, run_dir: Path) -> list[Observer]:
    """The progress display, the report, the warning of rewards that teach nothing, and the config's trackers."""
    trackers = [Tracker(name, config, run_dir) for name in dict.fromkeys(config.report_to)]
    progress = make_progress(run_dir)
    progress.metric_names = names_of(config.metrics or ())
    return [progress, ReportRefresher(run_dir), NoSignal(), *trackers]
