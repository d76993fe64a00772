"""Run a job on new worker processes, and relay what they say.

Workers run loratune's own module, never the user's script, so a script needs no __main__ guard and a notebook that
has used CUDA is safe. Each holds a socket to this process and exits when it closes, however this process ends.
"""

import math
import pickle
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TypeVar, cast

from loratune.config.functions import FUNCTION_KEYS
from loratune.errors import RunError, ScoringError
from loratune.launch import messages
from loratune.launch.agent import Agent, started_agent
from loratune.launch.messages import Blame
from loratune.launch.watchdog import REMEDY, Action, hang_seconds
from loratune.objectives.rewards.scores import Replies
from loratune.system.terminal import log
from loratune.train.job import Caller, Job, Task

T = TypeVar("T")

_SECONDS_FOR_OTHER_ERRORS = 1.0


class _Relay:
    """The parent's side of messages.py."""

    def __init__(self, server: socket.socket, agent: Agent, count: int, call: messages.Call, caller: Caller) -> None:
        self._server = server
        self._agent = agent
        self._count = count
        self._call = call
        self._caller = caller

        self._connections: list[Connection] = []
        self._listened_to: list[Connection] = []  # those that have neither finished nor failed
        self._ranks: dict[Connection, int] = {}
        self._ready: set[int] = set()
        self._results: dict[int, object] = {}
        self._failures: list[messages.Failed] = []
        self._answers: list[messages.Answer] = []
        self._has_asked_to_stop = False
        self._ready_deadline = math.inf
        self._failure_deadline = math.inf

    def result(self) -> object:
        """Rank 0's, once every worker has finished."""
        self._relay_until(lambda: len(self._results) == self._count)
        return self._results[0]

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def _relay_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self._pass_on_stop()
            self._raise_if_failed()
            # One at a time: while one worker lends its model, what the others said is heard too.
            waiting = wait([self._server, *self._listened_to], timeout=0.1)
            if self._server in waiting:
                self._accept()
            elif waiting:
                self._hear(cast(Connection, waiting[0]))

    def _accept(self) -> None:
        connection = Connection(self._server.accept()[0].detach())
        self._connections.append(connection)
        self._listened_to.append(connection)
        self._send(connection, self._call)
        if len(self._connections) == self._count:
            # From here on nothing is left behind, even if every process is killed at once.
            shutil.rmtree(Path(self._server.getsockname()).parent, ignore_errors=True)

    def _send(self, connection: Connection, message: messages.ToWorker) -> None:
        with suppress(OSError):  # a dead worker is noticed when it is next listened to
            connection.send(message)

    def _hear(self, connection: Connection) -> None:
        try:
            message: messages.FromWorker = connection.recv()
        except (EOFError, OSError):
            who = f"Worker {self._ranks[connection]}" if connection in self._ranks else "A worker"
            message = messages.Failed(self._died(who), Blame.DIED)

        match message:
            case messages.Connected(rank):
                self._ranks[connection] = rank
            case messages.Ready():
                self._ready.add(self._ranks[connection])
                self._ready_deadline = time.monotonic() + hang_seconds()
            case messages.Logged(level, text):
                log.log(level, text)
            case messages.Recorded(event):
                self._caller.record(event)  # type: ignore[arg-type]
            case messages.Scoring(replies):
                self._send(connection, self._scored(replies))
            case messages.Lending():
                self._borrow(connection)
            case messages.Answer():
                self._answers.append(message)
            case messages.Finished(result):
                self._results[self._ranks[connection]] = result
                self._listened_to.remove(connection)
            case messages.Failed():
                self._failures.append(message)
                self._listened_to.remove(connection)
                self._failure_deadline = min(self._failure_deadline, time.monotonic() + _SECONDS_FOR_OTHER_ERRORS)

    def _scored(self, replies: Replies) -> messages.Answer:
        try:
            return messages.Answer(value=self._caller.score(replies))
        except ScoringError as error:  # the workers save, and then fail with it
            return messages.Answer(error=error)

    def _borrow(self, connection: Connection) -> None:
        def run_task(task: Task) -> object:
            self._send(connection, messages.Call(pickle.dumps(task)))
            self._relay_until(lambda: bool(self._answers))
            answer = self._answers.pop()
            if answer.error is not None:
                raise answer.error
            return answer.value

        try:
            self._caller.lend(run_task)
        finally:
            self._pass_on_stop()  # first, so that the run stops at this step
            self._send(connection, messages.Returned())

    def _pass_on_stop(self) -> None:
        if self._has_asked_to_stop or len(self._connections) < self._count:
            return
        number = self._caller.wants_stop()
        if number:
            self._has_asked_to_stop = True
            for connection in self._listened_to:
                self._send(connection, messages.Stop(number))

    def _raise_if_failed(self) -> None:
        now = time.monotonic()
        if self._failures:
            all_have_spoken = len(self._connections) == self._count and not self._listened_to
            if all_have_spoken or now > self._failure_deadline:
                raise min(self._failures, key=lambda failure: failure.blame).error
        elif not self._listened_to and self._agent.has_ended():
            raise self._died("The launcher")
        elif len(self._ready) < self._count and now > self._ready_deadline:
            late = ", ".join(str(rank) for rank in range(self._count) if rank not in self._ready)
            raise RunError(f"Worker {late} has not started, {hang_seconds():g} s after the others. {REMEDY}")

    def _died(self, who: str) -> RunError:
        return RunError(
            f"{who} died with no error of its own, as when the system kills it for lack of RAM. Check free memory "
            f"and `loratune doctor`, then run it again to resume.\n{self._agent.last_words()}".strip()
        )


def _for_workers(job: Job) -> Job:
    """Without what may not be picklable. Workers read the prepared examples and the model's config for themselves."""
    stored = job.spec.config.storable()
    functions = {key: stored[key] for key in FUNCTION_KEYS if stored[key]}  # by name: they run in this process
    config = job.spec.config.replace(dataset=None, eval_dataset=None, **functions)
    return replace(job, spec=replace(job.spec, config=config, model_config=None))


def run_on_workers(action: Action[T], job: Job, caller: Caller) -> T:
    """Rank 0's result. If workers fail, the error that is the likeliest cause is raised, once."""
    hang_seconds()  # refuses a wrong setting before anything starts
    count = job.plan.processes
    call = messages.Call(pickle.dumps((action, _for_workers(job))))
    with ExitStack() as stack:
        # A socket's path must be short, and only this user may enter the folder.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="loratune-", dir="/tmp"))
        address = Path(folder) / "socket"
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(address))
        server.listen(count)

        # Closed after the kill: workers would otherwise leave by themselves, and not be waited for.
        connections = stack.enter_context(ExitStack())
        agent = stack.enter_context(started_agent(count, address))
        relay = _Relay(server, agent, count, call, caller)
        connections.callback(relay.close)
        return cast(T, relay.result())
