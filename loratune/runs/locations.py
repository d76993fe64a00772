"""A config's paths are stored as they were typed. This finds them again from any directory, and after a move."""

import glob
import os
from pathlib import Path
from typing import Any

from loratune.config import Config
from loratune.config.functions import FUNCTION_KEYS, in_file
from loratune.runs.record import Place, RunRecord

_DATA_KEYS = ("dataset", "eval_dataset")
_PATH_KEYS = ("model", "adapter", "chat_template", "offload_dir", *_DATA_KEYS)


def current_place(run_dir: Path) -> Place:
    return Place(run_dir=str(run_dir.resolve()), working_dir=os.getcwd())


def _inferred_place(record: RunRecord, run_dir: Path) -> Place:
    """For a run that did not note its place: `output_dir` leads from the working directory to the run."""
    typed = Path(record.config.get("output_dir", run_dir))
    if typed.is_absolute():
        return current_place(typed)
    if ".." in typed.parts:
        return current_place(run_dir)
    working_dir = os.path.normpath(run_dir.joinpath(*[".."] * len(typed.parts)))
    return Place(run_dir=str(run_dir), working_dir=working_dir)


def _matches(name: str, key: str) -> list[str]:
    """What a name stands for on this disk. Nothing, if it is a Hub id or a template's text."""
    if os.path.exists(name):
        return [name]
    return glob.glob(name, recursive=True) if key in _DATA_KEYS else []


def _found(typed: str, key: str, place: Place, run_dir: Path) -> str:
    original = os.path.normpath(os.path.join(place.working_dir, os.path.expanduser(typed)))
    moved = os.path.normpath(run_dir / os.path.relpath(original, place.run_dir))
    # A relative path belongs to the project, so a copy of the project uses its own file.
    candidates = (original, moved) if os.path.isabs(typed) else (moved, original)
    found = next((candidate for candidate in candidates if _matches(candidate, key)), typed)
    return typed if os.path.abspath(typed) == found else found


def _function_found(entry: str, key: str, place: Place, run_dir: Path) -> str:
    located = in_file(entry)
    return f"{_found(located.path, key, place, run_dir)}:{located.function}" if located else entry


def relocated(settings: dict[str, Any], record: RunRecord, run_dir: Path) -> dict[str, Any]:
    """The settings, with paths that are right from the present working directory. `run_dir` is absolute."""
    place = record.place or _inferred_place(record, run_dir)
    changes: dict[str, str | list[str]] = {}
    for key in _PATH_KEYS:
        value = settings.get(key)
        if isinstance(value, str):
            changes[key] = _found(value, key, place, run_dir)
        elif isinstance(value, list):
            changes[key] = [_found(str(item), key, place, run_dir) for item in value]
    for key in FUNCTION_KEYS:
        if isinstance(settings.get(key), list):
            changes[key] = [_function_found(str(entry), key, place, run_dir) for entry in settings[key]]
    return settings | changes


def input_paths(config: Config) -> list[Path]:
    """The files and folders that a config reads."""
    stored = config.storable()
    paths = []
    for key in _PATH_KEYS:
        names = stored[key] if isinstance(stored[key], list) else [stored[key]]
        for name in filter(None, names):
            paths += [Path(match).resolve() for match in _matches(os.path.expanduser(name), key)]
    return paths
