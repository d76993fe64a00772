"""Examples on disk, memory-mapped so that ranks share one copy.

A folder holds `tokens.bin` (int32: each example's ids, then its labels) and a subfolder for each set that points
into it, with `index.npy` and `about.json`.
"""

from __future__ import annotations

import hashlib
import json
from array import array
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

IGNORE = -100
VERSION = 1
TOKENS = "tokens.bin"
Ids: TypeAlias = "array[int]"

_FIELDS = ("start", "length", "targets", "source", "number", "hash")
INDEX = np.dtype([(name, np.int64) for name in _FIELDS])


class Example(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray  # not shifted; IGNORE where nothing is trained


def append(file: IO[bytes], index: Ids, ids: Ids, labels: Ids, source: int, number: int) -> bool:
    """Write an example and its index entry, unless it has no target."""
    targets = len(labels) - 1 - labels[1:].count(IGNORE)
    if targets <= 0:
        return False
    raw = (ids + labels).tobytes()
    digest = int.from_bytes(hashlib.sha256(raw).digest()[:8], signed=True)
    index.extend((file.tell() // 4, len(ids), targets, source, number, digest))
    file.write(raw)
    return True


def save(path: Path, index: np.ndarray, about: dict[str, Any]) -> None:
    path.mkdir()
    np.save(path / "index.npy", index, allow_pickle=False)
    fingerprint = hashlib.sha256(index["hash"].tobytes()).hexdigest()
    (path / "about.json").write_text(json.dumps({"version": VERSION, "fingerprint": fingerprint} | about))


class Examples:
    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        about = json.loads((self.path / "about.json").read_text())
        self._index = np.load(self.path / "index.npy", mmap_mode="r", allow_pickle=False)
        self._tokens = np.memmap(self.path.parent / TOKENS, np.int32, mode="r")
        if about["version"] != VERSION or self._index["start"][-1] + 2 * self._index["length"][-1] > len(self._tokens):
            raise ValueError(f"{self.path} is damaged, or is from another version of loratune")
        self._places: list[str] = about["places"]
        self.fingerprint: str = about["fingerprint"]
        self.counts: dict[str, int] = about["counts"]
        self.notes: list[str] = about["notes"]
        self.warnings: list[str] = about["warnings"]
        self.is_chat: bool = about["is_chat"]
        self.lengths = np.array(self._index["length"])
        self.target_counts = np.array(self._index["targets"])

    def __reduce__(self) -> tuple[type[Examples], tuple[Path]]:
        return Examples, (self.path,)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Example:
        start, length = int(self._index[index]["start"]), int(self.lengths[index])
        return Example(*np.array(self._tokens[start : start + 2 * length], np.int64).reshape(2, length))

    def origin(self, index: int) -> str:
        entry = self._index[index]
        return f"{self._places[entry['source']]} {entry['number']}"

    def last_reply(self, index: int) -> tuple[list[int], list[int]] | None:
        """The tokens before the last trained span, and that span. None if nothing precedes it."""
        ids, labels = self[index]
        end = np.flatnonzero(labels != IGNORE)[-1] + 1
        untrained = np.flatnonzero(labels[:end] == IGNORE)
        if not len(untrained):
            return None
        return ids[: untrained[-1] + 1].tolist(), labels[untrained[-1] + 1 : end].tolist()
