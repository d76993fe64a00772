"""A signal asks the loop to save and stop after the step that it is in. A second Ctrl-C stops at once."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from loratune.errors import Stopped

# Schedulers warn a job with SIGUSR1, which Windows lacks.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class StopRequest:
    """Calling it gives the number of the signal that asked for a stop, or 0."""

    def __init__(self) -> None:
        self.number = 0
        self.training = False  # until then there is nothing to save

    def __call__(self) -> int:
        return self.number

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and (self.number or not self.training):
            raise KeyboardInterrupt
        if not self.training:
            raise Stopped(f"Stopped by {signal.Signals(number).name} before training. Run it again to go on.", number)
        self.number = number
        os.write(2, b"\nSaving and stopping after this step. Ctrl-C again stops at once.\n")

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the signals, and afterwards give them back to their earlier handlers."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._handle) for number in SIGNALS if on_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
