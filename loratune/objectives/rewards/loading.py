"""From a config's entries to functions. This is the one place that runs a file which a config names."""

import hashlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from loratune.config.functions import Entry, FunctionKey, in_file, is_shipped, name_of, names_of
from loratune.data.row_columns import EXPECTED
from loratune.errors import InputError
from loratune.objectives.rewards import shipped
from loratune.system.terminal import log

Call = Callable[..., Any]


@dataclass(frozen=True)
class Function:
    name: str
    call: Call
    digest: str  # of its own text and a partial's plain arguments, and not of what it calls


def describe_error(error: BaseException) -> str:
    """As in `KeyError: 'answer' (rewards.py, line 4)`. The place is the outermost in the user's code."""
    text = traceback.format_exception_only(error)[-1].strip()
    if isinstance(error, SyntaxError):
        return f"{text} ({error.filename}, line {error.lineno})"
    libraries = (str(Path(__file__).parents[2]), str(Path(traceback.__file__).parent), "<frozen")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    if not frames:
        return text
    innermost = [frame for frame in frames if frame.filename == frames[0].filename][-1]
    return f"{text} ({innermost.filename}, line {innermost.lineno})"


def _run_file(key: FunctionKey, path: Path) -> ModuleType:
    """As a module, with its neighbours importable as they are for a script."""
    if not path.is_file():
        raise InputError(f"`{key}` names {path}, which is not a file. Check the path and the working directory.")
    log.info(f"Running {path}, for `{key}`.")
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # From its text: cached bytecode would miss an edit within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"`{key}` names {path}, which raised {describe_error(error)}. Mend that file.") from error
    return module


def _defined_in(module: ModuleType, name: str, key: FunctionKey) -> Call:
    function = getattr(module, name, None)
    if callable(function):
        return function
    own = [
        own_name
        for own_name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__
    ]
    raise InputError(
        f"`{key}` names `{name}`, and {module.__file__} has no such function. It has {', '.join(own) or 'none'}."
    )


def _shipped(entry: str, columns: Collection[str]) -> Call:
    name, _, argument = entry.partition(":")
    function = getattr(shipped, name)
    if name == "regex":
        return partial(function, pattern=argument)
    if name == "valid_json":
        return function

    column = argument or EXPECTED
    if column not in columns:
        lacking = f"the column `{argument}`" if argument else "a column of answers, such as `answer`"
        raise InputError(
            f"`{entry}` compares each reply with {lacking}, and the data has only {', '.join(columns)}. "
            f"Name yours, as in `{name}:COLUMN`."
        )
    return lambda completions, **given: function(completions, given[column])


def _digest(function: Call) -> str:
    bound = []
    while isinstance(function, partial):
        arguments = [*enumerate(function.args), *sorted(function.keywords.items())]
        # Another object's repr may hold its address, which differs in every run.
        bound += [repr(argument) for argument in arguments if isinstance(argument[1], str | int | float)]
        function = function.func
    try:
        text = inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError, SyntaxError):  # typed at a prompt, or written in C
        text = ""
    return hashlib.sha256("".join([text, *bound]).encode()).hexdigest()[:16]


def load_functions(key: FunctionKey, entries: Sequence[Entry], columns: Collection[str]) -> list[Function]:
    """Each file is run once. `columns` are the data's."""
    modules: dict[Path, ModuleType] = {}
    functions = []
    for name, entry in zip(names_of(entries), entries, strict=True):
        located = in_file(entry)
        if callable(entry):
            call = entry
        elif is_shipped(entry):
            call = _shipped(entry, columns)
        elif located:
            path = Path(os.path.abspath(os.path.expanduser(located.path)))  # a link keeps its name and neighbours
            if path not in modules:
                modules[path] = _run_file(key, path)
            call = _defined_in(modules[path], located.function, key)
        else:
            raise InputError(
                f"`{key}` had the Python function `{name_of(entry)}`, and a run stores no code. Pass it again, as in "
                f"FineTuner.load(folder, {key}=[{name_of(entry)}]), or name its file: {key}=file.py:{name_of(entry)}."
            )
        functions.append(Function(name, call, "" if is_shipped(entry) else _digest(call)))
    return functions
