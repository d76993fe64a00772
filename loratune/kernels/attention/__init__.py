"""Causal attention over packed examples, with no attention across them and no dense mask.

Tensors are tokens x heads x width. Keys and values may have fewer heads than queries.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loratune.kernels.attention.short import LONGEST, short_attention
from loratune.kernels.choosing.choice import kernel_op
from loratune.kernels.support import product_dtype, support

_QUERY_BLOCK = 512


@dataclass(frozen=True)
class Attention:
    scale: float
    window: int | None = None  # a token sees itself and the window - 1 before it
    softcap: float | None = None
    sinks: Tensor | None = None  # a logit for each head that takes part in the softmax and has no value

    @property
    def plain_softmax(self) -> bool:
        return self.softcap is None and self.sinks is None


class Queries(NamedTuple):
    """For queries that are only the last tokens of each example: those before them have attended elsewhere."""

    lengths: list[int]
    boundaries: Tensor


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Which keys each query sees, where the queries are the last of the keys."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (distance >= 0) & (distance < (window or keys))


def _explicit(q: Tensor, k: Tensor, v: Tensor, kind: Attention) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k).float() * kind.scale
    if kind.softcap:
        scores = torch.tanh(scores / kind.softcap) * kind.softcap
    scores = scores.masked_fill(~_visible(len(q), len(k), kind.window, q.device), -torch.inf)
    if kind.sinks is not None:
        scores = torch.cat((scores, kind.sinks.float()[:, None, None].expand(-1, len(q), 1)), -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)].to(v.dtype), v)


def attention_reference(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], kind: Attention) -> Tensor:
    examples = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
    return torch.cat([_explicit(*own, kind) for own in examples])


def _fused(q: Tensor, k: Tensor, v: Tensor, kind: Attention) -> Tensor:
    plain = len(q) == len(k) and len(k) <= (kind.window or len(k))
    mask = None if plain else _visible(len(q), len(k), kind.window, q.device)
    if support(q.device).cuda:  # CUDA's memory-efficient kernel does not take grouped heads
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=plain, scale=kind.scale, enable_gqa=grouped)
    return out.transpose(1, 2).squeeze(0)


def _one_example(q: Tensor, k: Tensor, v: Tensor, kind: Attention) -> list[Tensor]:
    """The output, in blocks. The queries are the last of the keys."""
    skipped = len(k) - len(q)
    within_window = len(k) <= (kind.window or len(k))
    needs_large_mask = skipped > 0 and len(q) > _QUERY_BLOCK
    if kind.plain_softmax and within_window and not needs_large_mask:
        return [_fused(q, k, v, kind)]
    # A block of queries at a time, computed again in backward, keeps memory linear in the length.
    attend = _fused if kind.plain_softmax else _explicit
    blocks = []
    for start in range(0, len(q), _QUERY_BLOCK):
        stop = start + _QUERY_BLOCK
        first_key = max(0, skipped + start + 1 - kind.window) if kind.window else 0
        seen = slice(first_key, skipped + stop)
        arguments = q[start:stop], k[seen], v[seen], kind
        blocks.append(checkpoint(attend, *arguments, use_reentrant=False, preserve_rng_state=False))
    return blocks


def by_example(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], kind: Attention, queries: Queries | None) -> Tensor:
    """The route that every device and every kind of attention has."""
    dtype = product_dtype(q)
    own_queries = q.to(dtype).split(queries.lengths if queries else lengths)
    examples = zip(own_queries, k.to(dtype).split(lengths), v.to(dtype).split(lengths), strict=True)
    blocks = [block for own in examples for block in _one_example(*own, kind)]
    out = blocks[0] if len(blocks) == 1 else torch.cat(blocks)
    return out.to(q.dtype)


@kernel_op
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: list[int],
    boundaries: Tensor,
    kind: Attention,
    queries: Queries | None = None,
) -> Tensor:
    """`boundaries` is 0 followed by the running sum of `lengths`, as int32 on the tensors' device."""
    is_short = max(lengths) <= min(kind.window or LONGEST, LONGEST)
    on_bf16_cpu = product_dtype(q) == torch.bfloat16 and not support(q.device).cuda
    if on_bf16_cpu and is_short and kind.plain_softmax and queries is None:
        return short_attention(q, k.to(q.dtype), v.to(q.dtype), lengths, kind.scale)
    return by_example(q, k, v, lengths, kind, queries)
