"""Calling one function as TRL does, and checking what it returns."""

import asyncio
import inspect
import math
import threading
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

from loratune.data.readers.rows import brief
from loratune.objectives.rewards.loading import Call, describe_error


class Fault(Exception):
    """What a function did wrong, as in `raised KeyError`. `reply` is the one to blame, if that is known."""

    def __init__(self, problem: str, reply: int | None = None) -> None:
        super().__init__(problem)
        self.reply = reply


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit):  # asyncio makes it the task's error, and then leaves the loop
            loop.run_forever()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all steps, since a client is bound to its loop. It has its own thread, since a notebook's is running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=_keep_running, args=[loop], daemon=True).start()
    return loop


def _in_full(result: object) -> object:
    """A generator or a `map` has yet to run the user's code."""
    return list(result) if isinstance(result, Iterator) else result


async def _awaited(result: Awaitable[object]) -> object:
    return _in_full(await result)


def _accepted(function: Call, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """A function with no **kwargs gets only the arguments that it names."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def start(function: Call, arguments: Mapping[str, Any]) -> Future[object]:
    """An async function goes on beside the others. Any other has finished on return."""
    done: Future[object] = Future()
    try:
        result = function(**_accepted(function, arguments))
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
        done.set_result(_in_full(result))
    except (Exception, SystemExit) as error:  # a reply that is run as code may call exit()
        done.set_exception(error)
    return done


def _number(value: Any, reply: int) -> float:
    if value is None:
        return math.nan
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise Fault(f"returned {brief(value)}, which is neither a finite number nor None", reply)
    return number


def scores_of(started: Future[object], count: int) -> list[float]:
    """A number for each of `count` replies, with NaN for None. Raises Fault."""
    error = started.exception()
    if error is not None:
        raise Fault(f"raised {describe_error(error)}") from error
    result: Any = started.result()
    if hasattr(result, "tolist"):  # an array or a tensor
        result = result.tolist()
    if isinstance(result, str | bytes | Mapping | set) or not isinstance(result, Iterable):
        raise Fault(f"returned {brief(result)}, and not a list with a score for each completion")
    values = list(result)
    if len(values) != count:
        raise Fault(f"returned a list of length {len(values)} for {count} completions")
    return [_number(value, reply) for reply, value in enumerate(values)]
