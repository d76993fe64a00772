"""Attention over packed examples, as one of transformers' attention functions. It gets no mask, and builds none."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from loratune.kernels.attention import Attention, Queries, packed_attention
from loratune.model.batch import Batch, running_batch
from loratune.model.decoding.cache import running_cache
from loratune.model.pieces.piece import running_piece
from loratune.model.recompute import around_attention

NAME = "loratune_packed"
# Of the tokens. Where little is shared, repeating a prefix's queries is cheaper than the masks that skip them.
_MOST_ROWS_FOR_OWN_QUERIES = 0.75


def attend_in_batch(q: Tensor, k: Tensor, v: Tensor, batch: Batch, kind: Attention) -> Tensor:
    """Only where tokens mix, as here, does a sequence get its own copy of a shared prefix."""
    tensors = batch.on(q.device)
    attend = partial(packed_attention, lengths=batch.lengths, boundaries=tensors.boundaries, kind=kind)
    if not batch.row_counts:
        with around_attention():
            return attend(q, k, v)

    k = k.index_select(0, tensors.spread)
    v = v.index_select(0, tensors.spread)
    if len(q) < _MOST_ROWS_FOR_OWN_QUERIES * len(k):
        with around_attention():
            return attend(q, k, v, queries=Queries(batch.row_counts, tensors.row_boundaries))
    q = q.index_select(0, tensors.spread)
    with around_attention():
        out = attend(q, k, v)
    return out.index_select(0, tensors.unspread)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    batch = running_batch()
    cache = running_cache()
    if attention_mask is not None or options.get("position_bias") is not None:
        raise NotImplementedError("packed attention takes no mask or bias")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    kind = Attention(scale, sliding_window, softcap, s_aux)
    # From [1, heads, rows, width] to [rows, heads, width].
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))

    if batch is None:
        if cache is None:
            raise NotImplementedError("packed attention needs a running batch or cache")
        return cache.attend(module, q, k, v, kind)[None], None
    if cache:
        cache.add_prompts(module, k, v, batch, kind)
    piece = running_piece()
    out = piece.attend(q, k, v, kind) if piece else attend_in_batch(q, k, v, batch, kind)
    return out[None], None


def register() -> str:
    """Make the function known to transformers, and return its name."""
    from transformers import AttentionInterface

    AttentionInterface.register(NAME, _attend)
    return NAME
