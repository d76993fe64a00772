"""The errors that users see. Each message names the cause and the remedy."""

from typing import Any


class LoratuneError(Exception):
    """The base of every error that loratune raises on purpose."""


class InputError(LoratuneError, ValueError):
    """A config, model, data set or machine that cannot be used as given. Exit status 2."""


class RunError(LoratuneError, RuntimeError):
    """A run that started and then failed. Exit status 1."""


class OutOfMemory(RunError):
    """A step did not fit. The run can go on from its last checkpoint with a leaner plan."""

    def __init__(self, message: str, leaner_plan: Any = None) -> None:
        super().__init__(message)
        self.leaner_plan = leaner_plan


class ScoringError(RunError):
    """A function of `rewards` or `metrics` raised, or returned what is no score."""


class EndTraining(Exception):
    """Raise it in `on_step` to make that step the run's last. It is no error: `train` returns a finished run."""


class Stopped(RunError):
    """A signal asked the run to stop, and it saved first."""

    def __init__(self, message: str, signal_number: int = 0) -> None:
        super().__init__(message)
        self.signal_number = signal_number
