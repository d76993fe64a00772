"""A micro-batch of packed or padded sequences, and how the modules deep in a model learn which one is running."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from loratune.data.store import IGNORED
from loratune.system.pinning import to_device

_LEAST_SAVING = 0.03  # of the tokens: below it, copying prefixes for attention costs more than sharing them saves


class Labelled(Protocol):
    """A sequence. Its labels are unshifted: a label is the token in its own place, or IGNORED."""

    @property
    def input_ids(self) -> np.ndarray: ...

    @property
    def labels(self) -> np.ndarray: ...


def target_count(sequence: Labelled) -> int:
    """How many of its tokens are trained. Nothing predicts the first."""
    return int((sequence.labels[1:] != IGNORED).sum())


class BatchTensors(NamedTuple):
    """A row is a token that goes through the layers. A prefix that sequences share has its rows once.

    In a padded batch the padding has rows too, and rows are counted through one sequence after another.
    """

    input_ids: Tensor  # [1, rows], or padded [sequences, longest]
    position_ids: Tensor  # the same
    boundaries: Tensor  # [1 + sequences]: 0, then where each whole sequence ends
    positions: Tensor  # [target tokens]: the rows whose next token is trained
    targets: Tensor  # [target tokens]
    # Where sequences share prefixes; else empty.
    spread: Tensor  # [tokens]: for each token of the whole sequences, its row
    unspread: Tensor  # [rows]: for each row, its token of the whole sequences
    row_boundaries: Tensor  # [1 + sequences]: 0, then where each sequence's own rows end


@dataclass(frozen=True)
class Batch:
    host: BatchTensors
    lengths: list[int]  # of the whole sequences
    target_counts: list[int]  # of each sequence; empty in a batch that only keeps a rank in step
    dropout_seed: tuple[int, ...] | None = None  # masks depend on this alone, so recomputing draws the same ones
    row_counts: list[int] = field(default_factory=list)  # each sequence's own rows, where they share prefixes
    extras: dict[str, Tensor] = field(default_factory=dict)  # the objective's, for these sequences, on the host
    temperature: float = 1.0  # divides the logits, for tokens that were sampled so
    groupings: dict[torch.device, tuple[list[Tensor], Tensor]] = field(default_factory=dict, repr=False)  # the mixers'
    _copies: dict[torch.device, BatchTensors] = field(default_factory=dict, repr=False)

    @property
    def rows(self) -> int:
        """How many tokens go through the layers."""
        return self.host.input_ids.numel()

    @property
    def is_padded(self) -> bool:
        return self.host.input_ids.shape[0] > 1

    def on(self, device: torch.device) -> BatchTensors:
        """The tensors on `device`, copied once."""
        if device not in self._copies:
            self._copies[device] = BatchTensors(*(to_device(tensor, device) for tensor in self.host))
        return self._copies[device]

    def rows_of_sequences(self) -> list[np.ndarray]:
        """For each whole sequence of a packed batch, its tokens' rows."""
        row_counts = self.row_counts or self.lengths
        shared = [length - own for length, own in zip(self.lengths, row_counts, strict=True)]
        return np.split(_spread(shared, row_counts), np.cumsum(self.lengths)[:-1])

    def extra(self, name: str, like: Tensor) -> Tensor:
        """One of `extras`, on the device of `like`."""
        return to_device(self.extras[name], like.device)

    def sequence_sums(self, values: Tensor) -> Tensor:
        """From [target tokens] to [sequences]."""
        return torch.stack([own.sum() for own in values.split(self.target_counts)])

    def sequence_means(self, values: Tensor) -> Tensor:
        """From [target tokens] to [sequences]."""
        return torch.stack([own.mean() for own in values.split(self.target_counts)])


def _shared_length(earlier_ids: np.ndarray, input_ids: np.ndarray, next_labels: np.ndarray) -> int:
    """How many tokens a sequence starts with that the one before it has too, short of any that predicts a target."""
    most = min(len(earlier_ids), len(input_ids) - 1)
    same = input_ids[:most] == earlier_ids[:most]
    untrained = next_labels[:most] == IGNORED
    stops = np.flatnonzero(~(same & untrained))
    return int(stops[0]) if len(stops) else most


def _shared_lengths(input_ids: list[np.ndarray], next_labels: list[np.ndarray]) -> list[int]:
    """For each sequence, how many rows it takes from the one before it: a system prompt's, or a pair's prompt's."""
    shared = [0]
    for index in range(1, len(input_ids)):
        shared.append(_shared_length(input_ids[index - 1], input_ids[index], next_labels[index]))
    worthwhile = sum(shared) >= _LEAST_SAVING * sum(len(row) for row in input_ids)
    return shared if worthwhile else [0] * len(shared)


def _boundaries(lengths: list[int]) -> Tensor:
    return torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))


def _spread(shared: list[int], row_counts: list[int]) -> np.ndarray:
    """For each token of the whole sequences, its row."""
    rows_of_each = [np.empty(0, dtype=np.int64)]
    first_row = 0
    for taken, own in zip(shared, row_counts, strict=True):
        rows_of_each.append(np.concatenate([rows_of_each[-1][:taken], np.arange(first_row, first_row + own)]))
        first_row += own
    return np.concatenate(rows_of_each)


def _packed(input_ids: list[np.ndarray], next_labels: list[np.ndarray], shared: list[int]) -> Batch:
    lengths = [len(row) for row in input_ids]
    position_ids = np.concatenate([np.arange(length) for length in lengths])  # [tokens]
    is_row = position_ids >= np.repeat(shared, lengths)
    labels = np.concatenate(next_labels)[is_row]
    positions = np.flatnonzero(labels != IGNORED)

    row_counts = []
    spread = unspread = np.empty(0, dtype=np.int64)
    if any(shared):
        row_counts = [length - taken for length, taken in zip(lengths, shared, strict=True)]
        spread = _spread(shared, row_counts)
        unspread = np.flatnonzero(is_row)

    tensors = BatchTensors(
        input_ids=torch.from_numpy(np.concatenate(input_ids)[is_row][None]),
        position_ids=torch.from_numpy(position_ids[is_row][None]),
        boundaries=_boundaries(lengths),
        positions=torch.from_numpy(positions),
        targets=torch.from_numpy(labels[positions]),
        spread=torch.from_numpy(spread),
        unspread=torch.from_numpy(unspread),
        row_boundaries=_boundaries(row_counts),
    )
    target_counts = [int((row != IGNORED).sum()) for row in next_labels]
    return Batch(tensors, lengths, target_counts, row_counts=row_counts)


def _next_labels(sequence: Labelled) -> np.ndarray:
    return np.append(sequence.labels[1:], IGNORED)


def pack(
    sequences: Sequence[Labelled], dropout_seed: tuple[int, ...] | None = None, share_prefix: bool = False
) -> Batch:
    """With no sequences, a batch of two dummy tokens, which keeps a rank in step with the others.

    With `share_prefix`, a start that neighbours have in common goes through the layers once.
    """
    if not sequences:
        dummy = _packed([np.array([0, 0])], [np.array([0, IGNORED])], shared=[0])
        return replace(dummy, target_counts=[], dropout_seed=dropout_seed)

    input_ids = [sequence.input_ids for sequence in sequences]
    next_labels = [_next_labels(sequence) for sequence in sequences]
    shared = _shared_lengths(input_ids, next_labels) if share_prefix else [0] * len(sequences)
    return replace(_packed(input_ids, next_labels, shared), dropout_seed=dropout_seed)


def pad(sequences: Sequence[Labelled], dropout_seed: tuple[int, ...] | None = None) -> Batch:
    """Padded on the right, where a causal model does not look, so it needs no mask.

    A sequence is padded with its own start. A long run of one token could overflow, or all go to one expert.
    """
    if len(sequences) < 2:
        return pack(sequences, dropout_seed)

    lengths = [len(sequence.input_ids) for sequence in sequences]
    longest = max(lengths)
    input_ids = [np.resize(sequence.input_ids, longest) for sequence in sequences]
    next_labels = [
        np.pad(_next_labels(sequence), (0, longest - length), constant_values=IGNORED)
        for sequence, length in zip(sequences, lengths, strict=True)
    ]
    end_to_end = _packed(input_ids, next_labels, shared=[0] * len(sequences))
    tensors = end_to_end.host._replace(
        input_ids=end_to_end.host.input_ids.view(-1, longest),
        position_ids=end_to_end.host.position_ids.view(-1, longest),
    )
    return Batch(tensors, lengths, end_to_end.target_counts, dropout_seed)


_running: ContextVar[Batch | None] = ContextVar("running_batch", default=None)


def running_batch() -> Batch | None:
    """The micro-batch that is going through the model. None while generating."""
    return _running.get()


@contextmanager
def running(batch: Batch | None) -> Iterator[None]:
    """Make `batch` the running one, in this thread."""
    token = _running.set(batch)
    try:
        yield
    finally:
        _running.reset(token)
