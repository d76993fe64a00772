"""Says so when a run's rewards give it nothing to learn from."""

from loratune.runs.metrics import CUT_SHARE, NO_SIGNAL_SHARE, Metrics, StepMetrics
from loratune.system.terminal import log

_FIRST_WARNING = 10  # steps in a row. Each further warning waits four times as long


def _cause(metrics: dict[str, float]) -> str:
    if "reward" not in metrics:
        return "Every function of `rewards` returns None"
    cause = f"The mean reward is {metrics['reward']:.3g}"
    if metrics[CUT_SHARE] > 0.5:
        cause += f", and {metrics[CUT_SHARE]:.0%} of the replies are cut at `max_new_tokens`"
    return cause


class NoSignal:
    """An observer. GRPO learns only from a group in which some replies score above others."""

    def __init__(self) -> None:
        self._total = 0
        self._in_a_row = 0
        self._next_warning = _FIRST_WARNING

    def start(self, step: int, total: int) -> None:
        self._total = total
        self._in_a_row = 0

    def record(self, metrics: Metrics) -> None:
        if not isinstance(metrics, StepMetrics):
            return
        if metrics.of_objective.get(NO_SIGNAL_SHARE) != 1:
            self._in_a_row = 0
            return
        self._in_a_row += 1
        is_whole_short_run = self._in_a_row == self._total < _FIRST_WARNING
        if self._in_a_row != self._next_warning and not is_whole_short_run:
            return
        self._next_warning *= 4
        log.warning(
            f"The rewards gave no signal in steps {metrics.step - self._in_a_row + 1:,} to {metrics.step:,}: in every "
            f"group all replies had the same reward, so nothing is learnt from them. {_cause(metrics.of_objective)}. "
            "Look at the replies in report.html. Give partial credit, use prompts that the model sometimes gets right "
            "and sometimes wrong, or raise `num_generations` or `temperature`."
        )

    def close(self) -> None:
        """It holds nothing open."""
