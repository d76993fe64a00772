"""What each worker process runs. It takes its job from the parent, reports to it, and ends when the parent does."""

import gc
import logging
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
from dataclasses import replace
from multiprocessing.connection import Client
from pathlib import Path
from types import FrameType
from typing import NoReturn, cast

from loratune.errors import LoratuneError, RunError
from loratune.launch import messages
from loratune.launch.joining import join_group, take_device
from loratune.launch.messages import Blame
from loratune.launch.watchdog import run_watched
from loratune.objectives.rewards.scores import Replies, Scores
from loratune.system.terminal import log
from loratune.train.job import Caller, RunTask
from loratune.weights.source import read_model_config

# A scheduler signals every process of a job. Not every system has the second.
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class _Parent:
    """The user's process, at the other end of a socket."""

    def __init__(self, address: Path) -> None:
        self._address = address
        try:
            self._connection = Client(str(address))
        except OSError:  # it died while the workers started
            self._follow_into_death()
        self._sending = threading.Lock()  # the watchdog and libraries' threads send too
        self.inbox: queue.SimpleQueue[messages.Call | messages.Returned] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[messages.Answer] = queue.SimpleQueue()
        self.stop_signal = 0
        threading.Thread(target=self._listen, daemon=True).start()

    def _follow_into_death(self) -> NoReturn:
        shutil.rmtree(self._address.parent, ignore_errors=True)  # a killed parent could not
        os._exit(1)  # the launcher then ends the other workers, and itself

    def _listen(self) -> None:
        while True:
            try:
                message: messages.ToWorker = self._connection.recv()
            except (EOFError, OSError):
                self._follow_into_death()
            if isinstance(message, messages.Stop):
                self.stop_signal = message.signal_number
            elif isinstance(message, messages.Answer):
                self._answers.put(message)
            else:
                self.inbox.put(message)

    def send(self, message: messages.FromWorker) -> None:
        with self._sending:
            self._connection.send(message)

    def note_signal(self, number: int, frame: FrameType | None) -> None:
        self.stop_signal = number

    def record(self, event: object) -> None:
        self.send(messages.Recorded(event))

    def report_hang(self, error: RunError) -> None:
        self.send(messages.Failed(error))

    def score(self, replies: Replies) -> Scores:
        self.send(messages.Scoring(replies))
        answer = self._answers.get()
        if answer.error is not None:
            raise answer.error
        return cast(Scores, answer.value)

    def lend(self, run_task: RunTask) -> None:
        self.send(messages.Lending())
        while True:
            message = self.inbox.get()
            if isinstance(message, messages.Returned):
                return
            try:
                answer = messages.Answer(value=run_task(pickle.loads(message.pickled)))
            except Exception as error:  # the caller's to handle, as it would be in one process
                answer = messages.Answer(error=error)
            self.send(answer)


class _LogToParent(logging.Handler):
    def __init__(self, parent: _Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(messages.Logged(record.levelno, record.getMessage()))


def _work(parent: _Parent, rank: int) -> object:
    call = parent.inbox.get()
    assert isinstance(call, messages.Call)
    action, job = pickle.loads(call.pickled)
    model_config = read_model_config(job.spec.config)[0]
    job = replace(job, spec=replace(job.spec, model_config=model_config))

    gc.freeze()  # the libraries' objects live as long as the process, and each full collection would visit them

    device = job.plan.devices[rank]
    take_device(device)
    parent.send(messages.Ready())
    group = join_group(rank, job.plan.processes, rank, device, parent.report_hang)

    caller = Caller(parent.record, lambda: parent.stop_signal, parent.lend, parent.score)
    return run_watched(action, job, group, caller, parent.report_hang)


def main() -> None:
    rank = int(os.environ["RANK"])
    parent = _Parent(Path(sys.argv[1]))
    parent.send(messages.Connected(rank))
    log.handlers = [_LogToParent(parent) if rank == 0 else logging.NullHandler()]
    for number in _STOP_SIGNALS:
        signal.signal(number, parent.note_signal)
    try:
        parent.send(messages.Finished(_work(parent, rank)))
    except LoratuneError as error:
        parent.send(messages.Failed(error))
    except Exception as error:
        lost_a_peer = "Connection" in str(error) or type(error).__name__.startswith("Dist")
        blame = Blame.LOST_A_PEER if lost_a_peer else Blame.OWN_ERROR
        parent.send(messages.Failed(RunError(f"Worker {rank} failed:\n{traceback.format_exc()}"), blame))
    threading.Event().wait()  # leaving now would break a peer's last collective


if __name__ == "__main__":
    main()
