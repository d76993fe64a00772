"""Runs parts in another process, so that one that fails, crashes or hangs does not stop the others.

Importing the libraries takes as long as most parts do. So a process is kept for as long as its parts leave it sound.
"""

import faulthandler
import gc
import logging
import multiprocessing
import pkgutil
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from gpu_parts.bench import Bench, Result

_MOST_BYTES_LEFT = 2**29  # on a card, after a part


@dataclass(frozen=True)
class Part:
    function: str  # as `module:name`. It is imported late, so a library that fails to import costs only its parts
    options: dict[str, Any] = field(default_factory=dict)
    alone: bool = False  # it changes its process for good
    needs: str | None = None  # a library without which it is left out

    def __call__(self, bench: Bench) -> Result:
        return {"ok": True} | pkgutil.resolve_name(self.function)(bench, **self.options)


def _attempt(part: Part, bench: Bench) -> Result:
    """The part's result, or its error, with loratune's warnings."""
    said: list[str] = []
    listener = logging.Handler(logging.WARNING)
    listener.emit = lambda record: said.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("loratune").addHandler(listener)
    try:
        result = part(bench)
    except Exception as error:
        result = {"ok": False, "error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    logging.getLogger("loratune").removeHandler(listener)
    return result | {"warnings": said}


def _has_emptied_cards() -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return True
    torch.cuda.empty_cache()
    return max(map(torch.cuda.memory_reserved, range(torch.cuda.device_count()))) <= _MOST_BYTES_LEFT


def _serve(connection: Connection) -> None:
    faulthandler.enable()  # a crash says where it happened
    while True:
        result = _attempt(*connection.recv())
        gc.collect()
        gc.freeze()  # the libraries' objects, which each later collection would visit
        is_sound = "error" not in result and _has_emptied_cards()  # CUDA's errors are for good
        connection.send((result, is_sound))


class Worker:
    """Starts its process when a part needs one."""

    def __init__(self) -> None:
        self._process: BaseProcess | None = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._connection, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end,))
        self._process.start()
        other_end.close()

    def _answer(self, seconds: float) -> tuple[Result, bool]:
        """The result, and whether the process can take another part."""
        assert self._process is not None
        if not self._connection.poll(seconds):
            return {"ok": False, "error": f"no answer in {seconds:.0f} s"}, False
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            self._process.join(10)
            return {"ok": False, "error": f"the process ended with status {self._process.exitcode}"}, False

    def run(self, part: Part, bench: Bench, seconds: float) -> Result:
        """The part's result. It is given up after `seconds`."""
        if seconds <= 0:
            return {"ok": False, "error": "no time was left; use --only or --minutes"}
        start = time.monotonic()
        if part.alone:
            self.close()
        if self._process is None:
            self._start()
        self._connection.send((part, bench))
        result, is_sound = self._answer(seconds)
        if part.alone or not is_sound:
            self.close()
        return result | {"seconds": round(time.monotonic() - start, 1)}

    def close(self) -> None:
        """End the process, and any ranks that it has started."""
        if self._process is None:
            return
        children = []
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self._process.pid).children(recursive=True)
        for process in (*children, self._process):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join()
        self._connection.close()
        self._process = None
