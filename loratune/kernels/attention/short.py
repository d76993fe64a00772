"""Causal attention over many short examples at once, for CPUs with bf16 instructions.

torch's CPU kernel computes a short example's whole square of scores, in products too small to run at speed. Here the
examples are sorted by length and cut into bands of positions. A band of all the examples that reach it is one batched
product against the keys up to its end. Backward computes the probabilities again, so memory stays linear.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loratune.system.internals import softmax_backward

LONGEST = 1024  # the gain over torch's kernel shrinks with length, and the indices grow with its square


class _Layout(NamedTuple):
    """Indices into a tensor viewed with one row for each token and key head. Padding repeats an example's last row."""

    band: int  # positions in a band
    seen: list[np.ndarray]  # for each band, the rows that it sees: [examples * key heads, positions]
    banded: np.ndarray  # each band's own rows, band after band
    padding: np.ndarray  # the places in `banded` that are padding
    unbanded: np.ndarray  # for each row, its place in `banded`


def _band_size(mean_length: float) -> int:
    """Padding should not outweigh the tokens."""
    for size in (64, 32):
        if size <= mean_length:
            return size
    return 16


@lru_cache(maxsize=16)  # every layer asks for the same
def _layout(lengths: tuple[int, ...], heads: int) -> _Layout:
    longest_first = np.argsort(lengths)[::-1]
    sizes = np.array(lengths)[longest_first, None, None]  # [examples, 1, 1]
    starts = np.cumsum([0, *lengths])[longest_first, None, None]
    band = _band_size(sizes.mean())

    seen = []
    real = []
    for start in range(0, max(lengths), band):
        reach = int((sizes > start).sum())  # this many examples have tokens in the band
        positions = np.arange(start + band)
        tokens = starts[:reach] + np.minimum(positions, sizes[:reach] - 1)  # [reach, 1, positions]
        rows = tokens * heads + np.arange(heads)[:, None]  # [reach, heads, positions]
        seen.append(rows.reshape(reach * heads, -1))
        real.append(np.broadcast_to(positions < sizes[:reach], rows.shape)[..., start:].ravel())

    banded = np.concatenate([rows[:, -band:].ravel() for rows in seen])
    is_real = np.concatenate(real)
    unbanded = np.flatnonzero(is_real)[np.argsort(banded[is_real])]
    return _Layout(band, seen, banded, np.flatnonzero(~is_real), unbanded)


def _rows(x: Tensor, layout: _Layout) -> Tensor:
    """[tokens * key heads, the heads that share a key head * width]"""
    return x.reshape(len(layout.unbanded), -1)


def _take(rows: Tensor, indices: np.ndarray) -> Tensor:
    return rows.index_select(0, torch.from_numpy(indices.ravel())).view(*indices.shape, -1)


def _bands(banded: Tensor, layout: _Layout, width: int) -> list[Tensor]:
    """For each band, a view of [examples * key heads, positions * the heads that share a key head, width]."""
    parts = banded.split([len(rows) * layout.band for rows in layout.seen])
    return [part.view(len(part) // layout.band, -1, width) for part in parts]


def _future(q: Tensor, k: Tensor, band: int) -> Tensor:
    """What to add to a band's scores against its own keys."""
    return q.new_full((band, band), -torch.inf).triu_(1).repeat_interleave(q.shape[1] // k.shape[1], 0)


def _probabilities(queries: Tensor, keys: Tensor, future: Tensor) -> Tensor:
    scores = torch.bmm(queries, keys.mT)
    scores[..., -future.shape[1] :].add_(future)
    return scores.softmax(-1)


def _carry(total: Tensor, from_later_bands: Tensor | None, finished: Tensor) -> Tensor:
    """`total` is a band's gradient for all the keys, or values, that it sees. Returns what earlier bands must add."""
    if from_later_bands is not None:
        total[: len(from_later_bands)].add_(from_later_bands)
    band = finished.shape[1]
    finished.copy_(total[:, -band:])
    return total[:, :-band]


class _ShortAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: _Layout, scale: float) -> Tensor:
        k_rows = _rows(k, layout)
        v_rows = _rows(v, layout)
        queries = _take(_rows(q, layout), layout.banded).mul_(scale)
        future = _future(q, k, layout.band)
        out = q.new_empty(len(queries), q.shape[1] // k.shape[1] * v.shape[2])

        query_bands = _bands(queries, layout, q.shape[2])
        out_bands = _bands(out, layout, v.shape[2])
        for band, seen in enumerate(layout.seen):
            weights = _probabilities(query_bands[band], _take(k_rows, seen), future)
            torch.bmm(weights, _take(v_rows, seen), out=out_bands[band])

        ctx.save_for_backward(q, k, v)
        ctx.layout = layout
        ctx.scale = scale
        return _take(out, layout.unbanded).view(*q.shape[:2], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        layout: _Layout = ctx.layout
        k_rows = _rows(k, layout)
        v_rows = _rows(v, layout)
        queries = _take(_rows(q, layout), layout.banded).mul_(ctx.scale)
        future = _future(q, k, layout.band)
        grads = _take(_rows(grad, layout), layout.banded).index_fill_(0, torch.from_numpy(layout.padding), 0)
        grad_k = k.new_empty(len(queries), k.shape[2])
        grad_v = v.new_empty(len(queries), v.shape[2])

        query_bands = _bands(queries, layout, q.shape[2])
        grad_bands = _bands(grads, layout, v.shape[2])
        grad_k_bands = _bands(grad_k, layout, k.shape[2])
        grad_v_bands = _bands(grad_v, layout, v.shape[2])
        carried_k = carried_v = None
        for band in reversed(range(len(layout.seen))):
            keys = _take(k_rows, layout.seen[band])
            values = _take(v_rows, layout.seen[band])
            weights = _probabilities(query_bands[band], keys, future)
            grad_scores = softmax_backward(torch.bmm(grad_bands[band], values.mT), weights)
            carried_k = _carry(torch.bmm(grad_scores.mT, query_bands[band]), carried_k, grad_k_bands[band])
            carried_v = _carry(torch.bmm(weights.mT, grad_bands[band]), carried_v, grad_v_bands[band])
            torch.bmm(grad_scores, keys, out=query_bands[band])  # the queries' place now holds their gradient
        grad_q = queries.mul_(ctx.scale)

        def unbanded(banded: Tensor, like: Tensor) -> Tensor:
            return _take(banded, layout.unbanded).view(like.shape)

        return unbanded(grad_q, q), unbanded(grad_k, k), unbanded(grad_v, v), None, None


def short_attention(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float) -> Tensor:
    """Tensors are [tokens, heads, width], as in `packed_attention`."""
    return _ShortAttention.apply(q, k, v, _layout(tuple(lengths), k.shape[1]), scale)
