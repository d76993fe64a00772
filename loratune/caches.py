"""Where results are kept between runs, and what makes a kept one stale."""

import hashlib
import os
from functools import cache
from importlib.metadata import distributions
from pathlib import Path


def cache_dir(name: str) -> Path:
    """A folder under LORATUNE_CACHE (default ~/.cache/loratune). Anything in it can be rebuilt."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("LORATUNE_CACHE") or home / "loratune") / name


@cache
def code_digest(sources: str, libraries: str) -> str:
    """Changes with these files of loratune (as globs) and these libraries' versions. Both are separated by spaces."""
    versions = [found.version for name in libraries.split() for found in distributions(name=name)]
    paths = sorted(path for pattern in sources.split() for path in Path(__file__).parent.glob(pattern))
    return hashlib.sha256(repr(versions).encode() + b"".join(path.read_bytes() for path in paths)).hexdigest()


def cache_file(name: str, *key: object) -> Path:
    return cache_dir(name) / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
