"""One pass from sources to stored sequences: which split each row goes to, and what it becomes."""

from __future__ import annotations

import hashlib
import json
from array import array
from collections.abc import Iterator
from itertools import islice
from typing import IO, TYPE_CHECKING

import numpy as np

from loratune.config import Config
from loratune.data.notes import preference_notes, source_notes, template_notes
from loratune.data.readers.rows import Row, RowError, Source
from loratune.data.sampling import draw, draw_by_prompt
from loratune.data.shapes.chat import to_chat
from loratune.data.shapes.columns import PAIRS, RATED, SUPERVISED, TEXT, TOKENS, Shape, UnclearColumns, bare
from loratune.data.shapes.inference import infer_shape, refuse_media, refuse_preferences
from loratune.data.shapes.preferences import to_pair, to_rated
from loratune.data.shapes.prompts import to_prompt
from loratune.data.shapes.values import as_text
from loratune.data.split import Split
from loratune.data.store import Place
from loratune.data.tokenizing.encoder import Encoded, Encoder
from loratune.data.tokenizing.preferences import encode_pair, encode_rated
from loratune.data.tokenizing.token_rows import encode_tokens
from loratune.errors import InputError
from loratune.system.terminal import progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPENING_ROWS = 100
_ROWS_PER_TICK = 64
_LEFT_OUT = -1  # in place of a split's number, for a row that no sample takes


def _all_rows(sources: list[Source]) -> Iterator[tuple[int, int, Row | RowError]]:
    """Each row, after its source's position in the list and its own number."""
    for position, source in enumerate(sources):
        for number, row in source.read(source):
            yield position, number, row


def _prompt_hash(shape: Shape | None, row: Row | RowError) -> int:
    """Equal for rows that share a prompt. It is 0 for a broken row, which is reported later."""
    if shape is None or isinstance(row, RowError):
        return 0
    read = to_pair if shape.kind is PAIRS else to_rated
    try:
        columns = shape.layout(row)
        prompt = to_prompt(row, columns) if shape.kind.is_prompt else read(row, columns).prompt
    except RowError:
        return 0
    # A pair with a fault has no prompt. Such rows are spread over both splits, and dropped there.
    text = json.dumps(row if prompt is None else prompt, sort_keys=True, default=str)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


def _broken_rows(count: int, first_fault: str) -> InputError:
    if count == 1:
        return InputError(first_fault)
    verb = "row is" if count == 2 else "rows are"
    return InputError(f"{first_fault} {count - 1:,} more {verb} broken.")


class Builder:
    """Writes the sequences of one or more data sets to `file`."""

    def __init__(
        self,
        config: Config,
        tokenizer: PreTrainedTokenizerBase | None,
        vocab_size: int,
        max_length: int,
        file: IO[bytes],
    ) -> None:
        self._config = config
        self._vocab_size = vocab_size
        self._max_length = max_length
        self._file = file
        self._encoder = None if tokenizer is None else Encoder(tokenizer, max_length)
        self._may_exceed_vocabulary = tokenizer is not None and len(tokenizer) > vocab_size
        self._columns_fit_a_source = False
        self._first_source: dict[bool, str] = {}  # by whether it holds pairs

    def build(
        self, sources: list[Source], limits: list[int | None], fraction: float = 0, evaluation: bool = False
    ) -> list[Split]:
        """One split, or with `fraction` two: the training set and the rows held out of it. Each has a limit."""
        shapes = self._shapes(sources, evaluation)
        kinds = {shape.kind for shape in shapes if shape}
        if self._encoder is None and kinds - {TOKENS}:
            raise InputError(
                f"{self._config.model} has no tokenizer files, so it cannot read text. "
                "Add them, or train on rows of `input_ids`."
            )

        splits = [Split(sources, self._max_length, limit) for limit in limits]
        if fraction and kinds == {TEXT}:  # one long file is one row, so windows are held out
            self._fill(splits, shapes, owners=None)
            self._hold_out_windows(splits, fraction)
        elif kinds and (fraction or limits[0]):
            self._fill(splits, shapes, self._owners(sources, shapes, limits, fraction))
        else:
            self._fill(splits, shapes, owners=None)

        for split in splits:
            split.check_enough()
            self._apply_limit(split)
            split.roles = [shape.columns if shape else {} for shape in shapes]
        if fraction:
            splits[1].read = splits[1].rows
            splits[1].notes[f"Held out of the training data by eval_fraction ({fraction:g})"] = False
        first = splits[0]
        first.notes = source_notes(sources, shapes) | first.notes
        if self._encoder and any(kind.is_chat for kind in first.kinds):
            first.notes |= template_notes(self._encoder, self._config)
        if not evaluation:
            first.notes |= preference_notes(first, self._config)
        return splits

    def _shapes(self, sources: list[Source], evaluation: bool) -> list[Shape | None]:
        """The config's `columns` apply to the sources that have them, and must fit one of the training sources."""
        alone = len(sources) == 1 and not evaluation
        shapes = [self._shape(source, must_fit_columns=alone) for source in sources]
        if self._config.columns and not self._columns_fit_a_source and not evaluation:
            self._shape(sources[0], must_fit_columns=True)  # raises, naming the columns that there are

        for source, shape in zip(sources, shapes, strict=True):
            if shape:
                self._first_source.setdefault(shape.kind is PAIRS, source.name)
        if len(self._first_source) > 1:
            raise InputError(
                f"{self._first_source[True]} holds preference pairs, and {self._first_source[False]} does not. "
                "A run has one objective, so give both `chosen` and `rejected`, or leave one out."
            )
        return shapes

    def _shape(self, source: Source, must_fit_columns: bool) -> Shape | None:
        """From the first of the opening rows that has one, so that a broken first row is reported as a row."""
        rows = [row for _, row in islice(source.read(source), _OPENING_ROWS) if isinstance(row, dict)]
        columns = self._config.columns
        if columns and not must_fit_columns:
            present = {bare(key) for row in rows for key in row}
            if present.isdisjoint(bare(name) for name in columns.values()):
                columns = None  # they are meant for another source

        errors = []
        for row in rows:
            try:
                shape = infer_shape(row, columns, source.name, self._config.objective)
            except InputError as error:
                errors.append(error)
                continue
            self._columns_fit_a_source |= bool(columns)
            return shape
        if not errors:
            return None
        first = errors[0]
        if not source.hint:
            raise first
        if isinstance(first, UnclearColumns):
            raise UnclearColumns(f"{first}\n{source.hint}", first.proposals)
        raise InputError(f"{first}\n{source.hint}")

    def _owners(
        self, sources: list[Source], shapes: list[Shape | None], limits: list[int | None], fraction: float
    ) -> np.ndarray:
        """For each row, the number of the split that takes it: [rows]."""
        may_share_prompts = any(shape and shape.kind not in SUPERVISED for shape in shapes)
        if fraction and may_share_prompts:  # as when several rows compare replies to one
            prompts = array("q", (_prompt_hash(shapes[source], row) for source, _, row in _all_rows(sources)))
            count = len(prompts)
            drawn = draw_by_prompt(np.array(prompts), fraction, limits, self._config.seed)
        else:
            count = sum(1 for _ in _all_rows(sources))
            drawn = draw(count, fraction, limits, self._config.seed)

        owners = np.full(count, _LEFT_OUT, np.int8)
        for owner, positions in enumerate(drawn):
            owners[positions] = owner
        return owners

    def _fill(self, splits: list[Split], shapes: list[Shape | None], owners: np.ndarray | None) -> None:
        """Give each row to its split; with no `owners`, to the first. Broken rows are counted to the end."""
        sources = splits[0].sources
        total = sum(source.size or 0 for source in sources) if owners is None else len(owners)
        broken = 0
        first_fault = ""
        with progress("Tokenizing", total or None) as advance:
            for position, (source, number, row) in enumerate(_all_rows(sources)):
                owner = 0 if owners is None else owners[position]
                split = None if owner == _LEFT_OUT else splits[owner]
                try:
                    if isinstance(row, RowError):
                        raise row
                    self._check_columns(shapes[source], row, sources[source], number)
                    self._add(split, shapes[source], row, Place(source, number, position))
                except RowError as error:
                    broken += 1
                    first_fault = first_fault or f"{sources[source].place(number)}: {error}."
                splits[0].read += 1
                if splits[0].read % _ROWS_PER_TICK == 0:
                    advance(_ROWS_PER_TICK)
        if broken:
            raise _broken_rows(broken, first_fault)

    def _check_columns(self, shape: Shape | None, row: Row, source: Source, number: int) -> None:
        """A later row may hold what the first did not."""
        if len(row) == 1 or self._config.columns:
            return
        place = source.place(number)
        refuse_media(row, place)
        if shape and shape.kind in SUPERVISED:
            refuse_preferences(row, place)

    def _add(self, split: Split | None, shape: Shape | None, row: Row, place: Place) -> None:
        if shape is None:  # the opening rows are all broken, and that is reported
            return
        encoded = self._encode(shape, row, is_wanted=split is not None)
        if split is not None:
            split.add(self._file, shape.kind, encoded, place)

    def _encode(self, shape: Shape, row: Row, is_wanted: bool) -> Encoded:
        """A row that the sample leaves out is checked, but not tokenized."""
        columns = shape.layout(row)
        if shape.kind is TOKENS:
            return encode_tokens(row, columns, self._vocab_size, self._max_length)

        assert self._encoder is not None
        if shape.kind is TEXT:
            text = as_text(row[columns["text"]], columns["text"])
            encoded = self._encoder.text(text) if is_wanted else Encoded()
        elif shape.kind.is_prompt:
            prompt = to_prompt(row, columns)
            encoded = self._encoder.prompt(prompt) if is_wanted else Encoded()
        elif shape.kind is PAIRS:
            pair = to_pair(row, columns)
            encoded = encode_pair(self._encoder, pair) if is_wanted else Encoded()
        elif shape.kind in RATED:
            rated = to_rated(row, columns)
            encoded = encode_rated(self._encoder, rated) if is_wanted else Encoded()
        else:
            chat = to_chat(row, columns)
            encoded = self._encoder.chat(chat) if is_wanted else Encoded()

        if self._may_exceed_vocabulary:
            highest = max((max(sequence.input_ids) for sequence in encoded.sequences), default=0)
            if highest >= self._vocab_size:
                problem = f"its text becomes token {highest}, outside the model's vocabulary of {self._vocab_size:,}"
                raise RowError(f"{problem}. Use the model's own tokenizer, or list the token in `new_tokens`")
        return encoded

    def _hold_out_windows(self, splits: list[Split], fraction: float) -> None:
        training, held_out = splits
        training.check_enough()
        windows = training.index
        drawn = draw(len(windows), fraction, [training.limit, held_out.limit], self._config.seed)
        training.keep(windows[drawn[0]])
        held_out.keep(windows[drawn[1]])
        held_out.kinds = training.kinds
        held_out.has_rendered_chats = training.has_rendered_chats
        held_out.rows = len(np.unique(held_out.index[["source", "number"]]))

    def _apply_limit(self, split: Split) -> None:
        """Rows that became several examples may have taken a split past its limit."""
        if split.limit is None:
            return
        if split.example_count > split.limit:  # never with pairs, of which a row is one
            [positions] = draw(len(split.index), 0, [split.limit], self._config.seed)
            split.keep(split.index[positions])
        if split.limit in (split.example_count, split.rows):
            split.notes[f"A sample of {split.limit:,} is used, chosen by seed {self._config.seed}"] = False
