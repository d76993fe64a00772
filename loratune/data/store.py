"""Sequences on disk, memory-mapped so that ranks share one copy.

A folder holds `tokens.bin` (int32: each sequence's ids, then its labels) and a subfolder for each set that points
into it, with `index.npy` and `about.json`.
"""

from __future__ import annotations

import hashlib
import json
from array import array
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np

from loratune.data.readers.rows import Row, Source
from loratune.errors import RunError
from loratune.system.terminal import log

IGNORED = -100
TOKENS = "tokens.bin"
Ids: TypeAlias = "array[int]"

_INDEX_FILE = "index.npy"
_ABOUT_FILE = "about.json"
_BYTES_PER_ID = 4
_SEQUENCES_PER_SCAN = 256


class TokenSequence(NamedTuple):
    """A sequence on its way into the store."""

    input_ids: Ids
    labels: Ids

    @property
    def target_count(self) -> int:
        """The first token is never a target, since nothing comes before it."""
        targets = self.labels[1:]
        return len(targets) - targets.count(IGNORED)


class StoredSequence(NamedTuple):
    """A sequence as the store gives it back."""

    input_ids: np.ndarray  # [length]
    labels: np.ndarray  # [length], not shifted; IGNORED where nothing is trained


class Place(NamedTuple):
    """Where a row is among a set's sources. `Entry` has the same fields."""

    source: int
    number: int
    position: int


class SourceRow(NamedTuple):
    """The row that a sequence came from."""

    source: str
    number: int  # its line, or its row where the source has no lines
    columns: Row | None  # None if the source has changed since


class Entry(NamedTuple):
    """A sequence's line in the index."""

    start: int  # in ids from the start of tokens.bin
    length: int
    targets: int
    source: int  # which of the set's sources its row is in
    number: int  # the row's line or row number there
    position: int  # among all the sources' rows, since several may share a line
    hash: int
    desirable: int  # 0 for a reply that is rated as bad, and otherwise 1


INDEX = np.dtype([(name, np.int64) for name in Entry.__annotations__])


@dataclass(frozen=True)
class About:
    """What is known of a set beside its tokens."""

    fingerprint: str
    counts: dict[str, int]
    notes: list[str]
    warnings: list[str]
    places: list[str]  # for each source, what goes before a row's number
    is_chat: bool
    is_plain_text: bool
    is_rated: bool
    is_prompts: bool
    sequences_per_example: int
    roles: list[dict[str, str]]  # for each source, role -> column


def _hash(raw: bytes) -> int:
    return int.from_bytes(hashlib.sha256(raw).digest()[:8], signed=True)


def append(file: IO[bytes], sequence: TokenSequence, place: Place, desirable: bool) -> Entry:
    """Write a sequence to tokens.bin."""
    raw = (sequence.input_ids + sequence.labels).tobytes()
    start = file.tell() // _BYTES_PER_ID
    file.write(raw)
    return Entry(start, len(sequence.input_ids), sequence.target_count, *place, _hash(raw), int(desirable))


def fingerprint(index: np.ndarray, is_rated: bool) -> str:
    """Of the tokens, labels and any ratings, in order. Stored runs resume by it, so its value must stay as it is."""
    digest = hashlib.sha256(index["hash"].tobytes())
    if is_rated:
        digest.update(index["desirable"].tobytes())
    return digest.hexdigest()


def save(path: Path, index: np.ndarray, about: About) -> None:
    """Write one set's subfolder."""
    path.mkdir()
    np.save(path / _INDEX_FILE, index, allow_pickle=False)
    (path / _ABOUT_FILE).write_text(json.dumps(asdict(about)))


class Examples:
    """A training or evaluation set. Each item is a sequence; a pair is two, the chosen and then the rejected."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._index = np.load(self.path / _INDEX_FILE, mmap_mode="r", allow_pickle=False)
        self._tokens = np.memmap(self.path.parent / TOKENS, np.int32, mode="r")
        self.lengths = np.array(self._index["length"])  # [sequences]
        self.target_counts = np.array(self._index["targets"])  # [sequences]

        about = About(**json.loads((self.path / _ABOUT_FILE).read_text()))
        self._places = about.places
        self._roles = about.roles
        self.sources: list[Source] = []  # only in the process that prepared it
        self.fingerprint = about.fingerprint
        self.counts = about.counts
        self.notes = about.notes
        self.warnings = about.warnings
        self.is_chat = about.is_chat  # every row was messages, or a prompt and a completion
        self.is_plain_text = about.is_plain_text  # every row was text, and none a rendered chat
        self.is_prompts = about.is_prompts  # with no replies: the model writes those
        self.sequences_per_example = about.sequences_per_example
        self.desirable: np.ndarray | None = None  # [sequences], if the replies are rated
        if about.is_rated:
            self.desirable = np.array(self._index["desirable"], bool)

    def __reduce__(self) -> tuple[type[Examples], tuple[Path]]:
        return Examples, (self.path,)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> StoredSequence:
        entry = self._entry(index)
        stored = np.array(self._tokens[entry.start : entry.start + 2 * entry.length])
        if _hash(stored.tobytes()) != entry.hash:
            raise RunError(
                f"The stored tokens of {self.origin(index)} were damaged while in use ({self.path.parent / TOKENS}). "
                "Run the same command again: it prepares them afresh."
            )
        input_ids, labels = stored.astype(np.int64).reshape(2, entry.length)
        return StoredSequence(input_ids, labels)

    def _entry(self, index: int) -> Entry:
        return Entry(*self._index[index].tolist())

    def origin(self, index: int) -> str:
        """The row that a sequence came from, as in `chats.jsonl, line 3`."""
        entry = self._entry(index)
        return f"{self._places[entry.source]} {entry.number}"

    def roles(self, index: int) -> dict[str, str]:
        """How a sequence's row was read: role -> column."""
        return self._roles[self._entry(index).source]

    def last_of_each_row(self, indices: list[int]) -> list[int]:
        """Of these sequences, in order, one for each row. A chat that became several ends in its last."""
        return list(dict(zip(self._index["position"][indices].tolist(), indices, strict=True)).values())

    def source_rows(self, indices: list[int]) -> list[SourceRow]:
        """The rows of these sequences, read again from `sources`."""
        entries = [self._entry(index) for index in indices]
        wanted = {entry.position for entry in entries}
        rows: dict[int, Row] = {}
        if any(source.has_changed() for source in self.sources):
            log.warning("The data has changed since it was read, so its rows' columns are left out.")
        else:
            numbered = enumerate(row for source in self.sources for _, row in source.read(source))
            rows = {position: row for position, row in numbered if position in wanted and isinstance(row, dict)}
        return [SourceRow(self.sources[entry.source].name, entry.number, rows.get(entry.position)) for entry in entries]

    @cached_property
    def trained_token_ids(self) -> np.ndarray:
        """The distinct ids that are targets, sorted."""
        tokens = np.asarray(self._tokens)  # slicing a memmap is several times slower
        label_starts = self._index["start"] + self.lengths
        label_ends = label_starts + self.lengths
        occurrences = np.zeros(0, np.int64)  # [highest id + 1]
        for first in range(0, len(self), _SEQUENCES_PER_SCAN):
            group = slice(first, first + _SEQUENCES_PER_SCAN)
            spans = zip(label_starts[group].tolist(), label_ends[group].tolist(), strict=True)
            labels = np.concatenate([tokens[start + 1 : end] for start, end in spans])
            counted = np.bincount(labels[labels != IGNORED], minlength=len(occurrences))
            counted[: len(occurrences)] += occurrences
            occurrences = counted
        return np.flatnonzero(occurrences)

    def last_reply(self, index: int) -> tuple[list[int], list[int]] | None:
        """The tokens before the last trained span, and that span. None if nothing precedes it."""
        input_ids, labels = self[index]
        if self.is_prompts:
            return input_ids.tolist(), []
        end = np.flatnonzero(labels != IGNORED)[-1] + 1
        untrained = np.flatnonzero(labels[:end] == IGNORED)
        if not len(untrained):
            return None
        start = untrained[-1] + 1
        return input_ids[:start].tolist(), labels[start:end].tolist()
