"""A training or evaluation set in the making, with an account of every row that was meant for it."""

from array import array
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from loratune.data import store
from loratune.data.readers.rows import Source, plural
from loratune.data.shapes.columns import RATED, TEXT, TEXT_PROMPTS, Kind
from loratune.data.tokenizing.encoder import Encoded
from loratune.errors import InputError

_TRUNCATED = "truncated to max_length ({:,}), which loses the end. Raise `max_length` to keep it"
_CUT_OFF = "dropped, with no reply within max_length ({:,}). Raise `max_length` to keep it"
_NO_TARGET = "dropped, with nothing to train: no assistant reply, text or label"
_WINDOWS = "Long text is cut into windows of max_length; every token is trained once"
_REWRITTEN = "The template rewrites earlier turns, so a chat becomes several examples; each reply is trained once"
_RENDERED = "The text holds rendered chats, whose prompts are trained too. To train only replies, give `messages`"
_RENDERED_PROMPT = "Prompts that the chat template was applied to beforehand are used as they are"
_MOST_REMARKS = 100


@dataclass
class Remark:
    """How many rows share a warning, and where the first is."""

    rows: int
    first_place: str


@dataclass
class Split:
    """The one place that keeps or drops a row's sequences."""

    sources: list[Source]
    max_length: int
    limit: int | None  # the most examples that it may have

    read: int = 0  # rows in the sources, before sampling
    rows: int = 0
    truncated: int = 0
    dropped: int = 0
    has_rendered_chats: bool = False
    kinds: set[Kind] = field(default_factory=set)
    roles: list[dict[str, str]] = field(default_factory=list)  # for each source, role -> column
    notes: dict[str, bool] = field(default_factory=dict)  # text -> whether it is a warning

    _entries: store.Ids = field(default_factory=lambda: array("q"))  # the index, flat
    _remarks: dict[str, Remark] = field(default_factory=dict)  # by warning
    _first_dropped: str = ""  # its place
    _first_fault: str = ""  # of that row, if it has one
    _cut_off: int = 0  # rows that max_length left no target
    _longest_cut_off: int = 0

    @property
    def index(self) -> np.ndarray:
        """[sequences] of store.INDEX."""
        return np.frombuffer(self._entries, store.INDEX)

    @property
    def sequences_per_example(self) -> int:
        return max((kind.sequences_per_example for kind in self.kinds), default=1)

    @property
    def example_count(self) -> int:
        return len(self.index) // self.sequences_per_example

    @property
    def is_rated(self) -> bool:
        return not self.kinds.isdisjoint(RATED)

    def keep(self, index: np.ndarray) -> None:
        """Replace the sequences by these."""
        self._entries = array("q", index.tobytes())

    def add(self, file: IO[bytes], kind: Kind, encoded: Encoded, origin: store.Place) -> None:
        """Store a row's sequences, one after another, and count what the row lost."""
        kept = [sequence for sequence in encoded.sequences if sequence.target_count or kind.is_prompt]
        for sequence in kept:
            self._entries.extend(store.append(file, sequence, origin, encoded.desirable))
        self.rows += 1
        self.kinds.add(kind)
        if len(kept) > kind.sequences_per_example:
            self.notes[_WINDOWS if kind is TEXT else _REWRITTEN] = False
        if encoded.is_rendered_chat:
            self.has_rendered_chats = True
            self.notes[_RENDERED_PROMPT if kind.is_prompt else _RENDERED] = False
        if kept and not encoded.too_long and not encoded.warnings:
            return

        place = self.sources[origin.source].place(origin.number)
        for warning in dict.fromkeys(encoded.warnings):
            self._remark(warning, place)
        if not kept:
            self._drop(encoded, place)
        elif encoded.too_long:
            self.truncated += 1
            self._remark(_TRUNCATED.format(self.max_length), place)

    def _drop(self, encoded: Encoded, place: str) -> None:
        if not self.dropped:
            self._first_dropped = place
            self._first_fault = encoded.fault
        self.dropped += 1
        if encoded.too_long:
            self._cut_off += 1
            self._longest_cut_off = max(self._longest_cut_off, encoded.too_long)

        if encoded.fault:
            self._remark(f"dropped, {encoded.fault}", place)
        elif encoded.too_long:
            self._remark(_CUT_OFF.format(self.max_length), place)
        else:
            self._remark(_NO_TARGET, place)

    def _remark(self, warning: str, place: str) -> None:
        if warning in self._remarks:
            self._remarks[warning].rows += 1
        elif len(self._remarks) < _MOST_REMARKS:
            self._remarks[warning] = Remark(1, place)

    def check_enough(self) -> None:
        """Refuse a set that is empty, or that lost more than half of its rows."""
        names = ", ".join(source.name for source in self.sources[:3])
        rows = plural(self.rows, "row")
        if not self.rows:
            raise InputError(f"The data set is empty: {names} has no rows. Add some, or name another.")
        if self._cut_off * 2 > self.rows:
            raise InputError(
                f"max_length ({self.max_length:,}) leaves nothing to train in {self._cut_off:,} of {rows} "
                f"of {names}. Raise `max_length` to {self._longest_cut_off:,} or more, or shorten the prompts."
            )
        if self.dropped * 2 > self.rows:
            problem = f"There is nothing to train in {self.dropped:,} of {rows}, the first at {self._first_dropped}"
            if self._first_fault:
                raise InputError(f"{problem}, {self._first_fault}.")
            raise InputError(
                f"{problem}. Each needs an assistant reply, text, or labels other than -100. "
                "Check the roles, `columns` and `max_length`."
            )

    def _example_hashes(self) -> np.ndarray:
        """[examples], equal where the sequences and the rating are."""
        hashes = self.index["hash"] ^ self.index["desirable"]
        by_example = hashes.reshape(-1, self.sequences_per_example)
        places = 2 * np.arange(self.sequences_per_example) + 1  # so that a pair differs from its reverse
        return (by_example * places).sum(axis=1)

    def about(self, evaluation: "Split | None") -> store.About:
        """What is stored beside the tokens. A training set is given its evaluation set, if it has one."""
        index = self.index
        hashes = self._example_hashes()
        shared = int(np.isin(hashes, evaluation._example_hashes()).sum()) if evaluation else 0
        counts = {
            "read": self.read,
            "examples": len(hashes),
            "truncated": self.truncated,
            "dropped": self.dropped,
            "duplicated": len(hashes) - len(np.unique(hashes)),
            "shared_with_eval": shared,
            "tokens": int(index["length"].sum()),
            "target_tokens": int(index["targets"].sum()),
        }

        warnings = [text for text, is_warning in self.notes.items() if is_warning]
        for text, remark in self._remarks.items():
            warnings.append(f"{plural(remark.rows, 'row')} (first: {remark.first_place}): {text}")
        if shared:
            warnings.append(f"The evaluation set repeats {plural(shared, 'training example')}, which flatters its loss")

        return store.About(
            fingerprint=store.fingerprint(index, self.is_rated),
            counts=counts,
            notes=[text for text, is_warning in self.notes.items() if not is_warning],
            warnings=warnings,
            places=[f"{source.name}, {source.unit}" for source in self.sources],
            is_chat=all(kind.is_chat for kind in self.kinds),
            is_plain_text=self.kinds in ({TEXT}, {TEXT_PROMPTS}) and not self.has_rendered_chats,
            is_rated=self.is_rated,
            is_prompts=any(kind.is_prompt for kind in self.kinds),
            sequences_per_example=self.sequences_per_example,
            roles=self.roles,
        )
