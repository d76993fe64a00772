"""Attention for one new token in each row, over its prompt's keys and values and then its own.

The rows that sample from one prompt read the same copy of it. A "lane" is one key head of one row or one prompt.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from loratune.kernels.attention import Attention


class KeysAndValues(NamedTuple):
    keys: Tensor  # [lanes, tokens, width]
    values: Tensor


class Sharing(NamedTuple):
    """Each prompt's lane has equally many seats, for the lanes of its rows. An empty seat repeats another."""

    sitters: Tensor  # [prompt lanes * seats]: the row lane in each seat
    seats: Tensor  # [row lanes]: the seat of each


class CachedPrompts(NamedTuple):
    """Padded on the left."""

    cached: KeysAndValues
    padding: Tensor | None  # [prompt lanes, 1, tokens]: 0, or minus infinity
    sharing: Sharing | None  # None if row i is the only one of prompt i

    def by_prompt(self, x: Tensor) -> Tensor:
        """From [row lanes, group, width] to [prompt lanes, seats * group, width]."""
        if self.sharing is None:
            return x
        return x.index_select(0, self.sharing.sitters).view(len(self.cached.keys), -1, x.shape[-1])

    def by_row(self, x: Tensor) -> Tensor:
        """The way back."""
        if self.sharing is None:
            return x
        return x.view(len(self.sharing.sitters), -1, x.shape[-1]).index_select(0, self.sharing.seats)


def _scores(q: Tensor, keys: Tensor, kind: Attention) -> Tensor:
    """In fp32: some models' scores are too large for 16 bits."""
    scores = torch.bmm(q, keys.mT) if q.dtype == torch.float32 else torch.bmm(q, keys.mT, out_dtype=torch.float32)
    if kind.softcap:
        return scores.mul_(kind.scale / kind.softcap).tanh_().mul_(kind.softcap)
    return scores.mul_(kind.scale)


def _weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    if values.shape[1] == 1:  # for this shape alone, torch 2.14 would compile a Triton kernel
        return weights * values
    return torch.bmm(weights, values)


def cached_attention(q: Tensor, own: KeysAndValues, prompts: CachedPrompts | None, kind: Attention) -> Tensor:
    """`q` and the result are [rows, heads, width]. It sees all the keys that it is given: a window is the caller's."""
    rows, heads, width = q.shape
    lanes, own_tokens, _ = own.keys.shape
    queries = q.reshape(lanes, -1, width).to(own.keys.dtype)  # [row lanes, group, width]

    scores = [_scores(queries, own.keys, kind)]
    if prompts:
        prompt_scores = _scores(prompts.by_prompt(queries), prompts.cached.keys, kind)
        if prompts.padding is not None:
            prompt_scores += prompts.padding
        scores.append(prompts.by_row(prompt_scores))
    if kind.sinks is not None:
        scores.append(kind.sinks.float().repeat(rows).view(lanes, -1, 1))
    weights = torch.cat(scores, -1).softmax(-1).to(own.values.dtype)

    out = _weighted_sum(weights[..., :own_tokens], own.values)
    if prompts:
        prompt_weights = weights.narrow(-1, own_tokens, prompts.cached.values.shape[1])
        out += prompts.by_row(_weighted_sum(prompts.by_prompt(prompt_weights), prompts.cached.values))
    return out.view(rows, heads, -1).to(q.dtype)
