"""How `rewards` and `metrics` name their functions. Nothing here imports or runs one."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

FunctionKey = Literal["rewards", "metrics"]
FUNCTION_KEYS: tuple[FunctionKey, ...] = ("rewards", "metrics")
# A callable, `file.py:function`, a shipped name with any argument after a colon, or a callable's stored form.
Entry = str | Callable[..., Any]

SHIPPED = ("exact_match", "last_number", "regex", "valid_json")
_IN_FILE = re.compile(r"(.+\.py):(\w+)")
_STORED_CALLABLE = re.compile(r"<function (\w+)>")
_FORMS = "Write `file.py:function`, or exact_match, last_number, regex:PATTERN or valid_json; in Python, a function"


class InFile(NamedTuple):
    path: str
    function: str


def is_shipped(entry: Entry) -> bool:
    return isinstance(entry, str) and entry.partition(":")[0] in SHIPPED


def in_file(entry: Entry) -> InFile | None:
    """The two parts of `file.py:function`. None for any other entry."""
    match = None if callable(entry) or is_shipped(entry) else _IN_FILE.fullmatch(entry)
    return InFile(*match.groups()) if match else None


def name_of(entry: Entry) -> str:
    """The function's own name, in characters that every tracker takes."""
    while isinstance(entry, partial):
        entry = entry.func
    if callable(entry):
        return re.sub(r"\W", "", getattr(entry, "__name__", type(entry).__name__))
    located = in_file(entry)
    if located:
        return located.function
    stored = _STORED_CALLABLE.fullmatch(entry)
    return stored[1] if stored else entry.partition(":")[0]


def names_of(entries: Sequence[Entry]) -> list[str]:
    """Under which each is reported. A second function of one name is name_2."""
    names: list[str] = []
    for entry in entries:
        name = name_of(entry)
        number = 1
        while name in names:
            number += 1
            name = f"{name_of(entry)}_{number}"
        names.append(name)
    return names


def as_stored(entry: Entry) -> str:
    """A callable is stored by its name alone. Whoever opens the run passes it again."""
    return f"<function {name_of(entry)}>" if callable(entry) else entry


def without_place(entry: Entry) -> str:
    """The same for one function, whether it is passed itself or by its file, and wherever that is."""
    return str(entry) if is_shipped(entry) else name_of(entry)


def _check_shipped(entry: str) -> None:
    name, _, argument = entry.partition(":")
    if name == "valid_json" and argument:
        raise ValueError("valid_json takes nothing after a colon")
    if name != "regex":
        return
    if not argument:
        raise ValueError("regex needs its pattern, as in 'regex:^[0-9]+$'")
    try:
        re.compile(argument)
    except re.error as error:
        raise ValueError(f"{argument!r} is not a regular expression ({error})") from None


def _check(entry: object) -> None:
    if hasattr(entry, "state_dict"):
        raise ValueError("a reward model is not placed or run for you. Pass a function that calls it")
    if callable(entry):
        return
    if not isinstance(entry, str):
        raise ValueError(f"{entry!r} is not a function. {_FORMS}")
    if is_shipped(entry):
        _check_shipped(entry)
    elif not (in_file(entry) or _STORED_CALLABLE.fullmatch(entry)):
        raise ValueError(f"{entry!r} names no function. {_FORMS}")


def function_entries(value: object) -> list[Entry] | None:
    """From one entry, several with commas between, or a list. Raises ValueError."""
    if isinstance(value, str) and "regex:" not in value:  # a pattern may hold commas
        value = [name.strip() for name in value.split(",")]
    entries: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    for entry in entries:
        _check(entry)
    return entries or None
