"""Ends a run whose ranks all stand still, and names the one that the others wait for.

A collective's time-out cannot do this. It must outlast the longest honest wait, such as for a rank that is loading a
large model, and it names the ranks that waited. So each rank posts its status in the process group's store, and reads
the others'. As long as any one of them works, the run is not hung.
"""

import json
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from loratune.errors import InputError, RunError
from loratune.launch.activity import Activity
from loratune.placement import Group
from loratune.system.internals import collectives_joined
from loratune.system.terminal import log
from loratune.train.job import Caller, Job

T = TypeVar("T")
Action = Callable[[Job, Group, Caller], T]
OnHang = Callable[[RunError], None]

_DEFAULT_SECONDS = 300
_LOOKS = 30  # at the ranks, within that time
_LONGEST_PAUSE = 5.0  # seconds between two looks
_LEFT = "its exit from the run"  # the place of a rank that has finished or failed

REMEDY = (
    "Check that machine and its card (`nvidia-smi`, `dmesg`, `loratune doctor`), then run it again to resume. "
    "LORATUNE_HANG_SECONDS sets how long to wait, and 0 waits for ever."
)


def hang_seconds() -> float:
    """How long all ranks may stand still: LORATUNE_HANG_SECONDS, where 0 is for ever."""
    text = os.environ.get("LORATUNE_HANG_SECONDS") or str(_DEFAULT_SECONDS)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) or math.inf
    raise InputError(f"LORATUNE_HANG_SECONDS is {text!r}. Write a number of seconds, or 0 to wait for ever.")


@dataclass(frozen=True)
class Status:
    """What a rank last posted. Machines' clocks differ, so its times are only compared with its own."""

    host: str = "an unknown machine"
    posted_at: float = 0
    worked_at: float = 0
    collectives: int = 0  # how many it has started
    place: str = ""


def diagnosis(statuses: list[Status], silent: list[int]) -> str:
    """Who holds the run up. `silent` are the ranks that no longer post."""

    def named(rank: int) -> str:
        return f"Rank {rank} on {statuses[rank].host}"

    if len(silent) == len(statuses):
        return f"{named(0)}, through whose machine the ranks meet, cannot be reached."
    dead = [rank for rank in silent if statuses[rank].place != _LEFT]
    if dead:
        return " ".join(f"{named(rank)} does not answer: it is dead or frozen." for rank in dead)

    most = max(status.collectives for status in statuses)
    behind = [rank for rank, status in enumerate(statuses) if status.collectives < most]
    if not behind:
        places = " ".join(f"{named(rank)} is at {status.place}." for rank, status in enumerate(statuses))
        return f"No rank is behind the others, so a card, a link or a disk hangs. {places}"
    return " ".join(f"{named(rank)} keeps the others waiting, at {statuses[rank].place}." for rank in behind)


class Watchdog:
    """Watches the thread that creates it, and its like on the other ranks."""

    def __init__(self, group: Group, on_card: bool, seconds: float, on_hang: OnHang) -> None:
        self._group = group
        self._seconds = seconds
        self._pause = min(seconds / _LOOKS, _LONGEST_PAUSE)
        self._on_hang = on_hang
        self._activity = Activity(on_card)
        # A connection of its own, since the working thread may block on the group's.
        self._store = group.control.get_group_store().clone()
        self._worked_at = 0.0
        self._statuses = [Status()] * group.size
        self._is_excused = False
        self._done = threading.Event()
        # Time is counted in looks, so that a job which was suspended as a whole does not seem hung when it wakes.
        self._looks_without_work = 0
        self._looks_without_post = [0] * group.size

    @contextmanager
    def running(self) -> Iterator[None]:
        # Two threads, because talking to a frozen machine blocks.
        threads = [threading.Thread(target=task, daemon=True) for task in (self._exchange, self._judge)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._done.set()
            for thread in threads:
                thread.join(_LONGEST_PAUSE)

    def excusing(self, function: Callable[[Any], T]) -> Callable[[Any], T]:
        """`function`, whose calls count as work however long they take."""

        def excused(argument: Any) -> T:
            self._is_excused = True
            try:
                return function(argument)
            finally:
                self._is_excused = False

        return excused

    def _exchange(self) -> None:
        while not self._done.is_set():
            with suppress(RuntimeError):  # a store that cannot be reached counts as silence
                self._post(self._activity.place())
                self._read()
            self._done.wait(self._pause)
        with suppress(RuntimeError):
            self._post(_LEFT)

    def _post(self, place: str) -> None:
        collectives = collectives_joined(dist.group.WORLD) + collectives_joined(self._group.control)
        status = Status(socket.gethostname(), time.time(), self._worked_at, collectives, place)
        self._store.set(f"status/{self._group.rank}", json.dumps(asdict(status)))

    def _read(self) -> None:
        for rank, before in enumerate(self._statuses):
            # Unlike `get`, this does not wait for a rank that has posted nothing yet.
            status = Status(**json.loads(self._store.compare_set(f"status/{rank}", "", "{}")))
            if status.posted_at != before.posted_at:
                self._looks_without_post[rank] = 0
            if status.worked_at != before.worked_at:
                self._looks_without_work = 0
            self._statuses[rank] = status

    def _judge(self) -> None:
        patience = self._seconds / self._pause
        while not self._done.wait(self._pause):
            self._looks_without_work += 1
            if self._activity.since_last_look() or self._is_excused:
                self._worked_at = time.time()
                self._looks_without_work = 0
            for rank in range(self._group.size):
                self._looks_without_post[rank] += 1
            if self._looks_without_work > patience:
                silent = [rank for rank, looks in enumerate(self._looks_without_post) if looks > patience / 2]
                cause = diagnosis(self._statuses, silent)
                self._on_hang(RunError(f"No rank has done anything for {self._seconds:g} s. {cause} {REMEDY}"))
                return


@contextmanager
def watching(group: Group, on_card: bool, on_hang: OnHang) -> Iterator[Watchdog | None]:
    """Every rank must enter. `on_hang` is called from another thread."""
    seconds = hang_seconds()
    if group.size == 1 or math.isinf(seconds):
        yield None
        return
    group.largest(0)  # a rank that is still preparing cannot be watched, and may take hours
    watchdog = Watchdog(group, on_card, seconds, on_hang)
    with watchdog.running():
        yield watchdog


def run_watched(action: Action[T], job: Job, group: Group, caller: Caller, on_hang: OnHang) -> T:
    """Run `action` in this process. The user's own code, which `caller` reaches, may take any time."""
    with watching(group, job.plan.devices[0] != "cpu", on_hang) as watchdog:
        if watchdog:
            excusing = watchdog.excusing
            caller = replace(
                caller, record=excusing(caller.record), lend=excusing(caller.lend), score=excusing(caller.score)
            )
        return action(job, group, caller)


def exit_with(error: RunError) -> NoReturn:
    """For a rank that a launcher started. Its working thread is stuck in a call, so nothing can be raised there."""
    log.error(str(error))
    os._exit(1)
