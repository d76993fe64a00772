"""One attention's keys and values: each prompt's once, and then each row's own."""

import torch
from torch import Tensor

from loratune.kernels.attention import Attention
from loratune.kernels.attention.cached import CachedPrompts, KeysAndValues, cached_attention
from loratune.kernels.support import product_dtype
from loratune.model.decoding.rows import Compaction, Rows

_FIRST_CAPACITY = 64


def _buffer(like: Tensor, count: int, tokens: int) -> Tensor:
    """[count, key heads, tokens, width], not filled. A CPU's is in fp32, whose products read a slice where it lies."""
    dtype = product_dtype(like) if like.is_cuda else torch.float32
    return like.new_empty(count, like.shape[1], tokens, like.shape[-1], dtype=dtype)


def _lanes(buffers: list[Tensor], tokens: slice) -> KeysAndValues:
    return KeysAndValues(*(buffer.flatten(0, 1)[:, tokens] for buffer in buffers))


class AttentionCache:
    """Prompts are padded on the left, and all rows have equally many tokens of their own. So a window is a slice."""

    def __init__(self, window: int | None, most_steps: int) -> None:
        self._window = window
        self._steps_left = most_steps
        self._steps = 0
        self._prompts: list[Tensor] = []  # keys and values
        self._own: list[Tensor] = []
        self._filled = 0  # tokens in `_own`. A window lets the earliest go

    def _visible(self, tokens: int, later_tokens: int) -> int:
        """How many of these tokens are in the window, when so many more come after them."""
        return tokens if self._window is None else max(0, min(tokens, self._window - later_tokens))

    def add_prompts(self, k: Tensor, v: Tensor, sources: Tensor, first_prompt: int, rows: Rows) -> None:
        """`k` and `v` are a packed batch's. `sources` is [its prompts, longest prompt of all]: rows of those."""
        kept = self._visible(rows.longest_prompt, later_tokens=1)
        if not self._prompts:
            self._prompts = [_buffer(x, len(rows.prompt_lengths), kept).zero_() for x in (k, v)]
        sources = sources[:, rows.longest_prompt - kept :]
        for buffer, x in zip(self._prompts, (k, v), strict=True):
            buffer[first_prompt : first_prompt + len(sources)] = x[sources].transpose(1, 2)

    def _make_room(self, k: Tensor, v: Tensor) -> None:
        """Buffers double, since most replies end long before their limit."""
        kept = self._visible(self._filled, later_tokens=1)
        capacity = kept + min(max(kept, _FIRST_CAPACITY), self._steps_left)
        larger = [_buffer(x, len(x), capacity) for x in (k, v)]
        for new, old in zip(larger, self._own, strict=False):  # at first there are none
            new[:, :, :kept] = old[:, :, self._filled - kept : self._filled]
        self._own = larger
        self._filled = kept

    def _append(self, k: Tensor, v: Tensor) -> None:
        if not self._own or self._filled == self._own[0].shape[2]:
            self._make_room(k, v)
        for buffer, x in zip(self._own, (k, v), strict=True):
            buffer[:, :, self._filled] = x
        self._filled += 1
        self._steps += 1
        self._steps_left -= 1

    def _visible_prompts(self, rows: Rows, key_heads: int, device: torch.device) -> CachedPrompts | None:
        count = self._visible(rows.longest_prompt, later_tokens=self._steps)
        if not count:
            return None
        padding = rows.padding(key_heads, device)
        return CachedPrompts(
            _lanes(self._prompts, slice(-count, None)),
            None if padding is None else padding[..., -count:],
            rows.sharing(key_heads, device),
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rows: Rows, kind: Attention) -> Tensor:
        """Take in each row's new token, and attend from it. All are [rows, heads, width]."""
        self._append(k, v)
        first = self._filled - self._visible(self._filled, later_tokens=0)
        own = _lanes(self._own, slice(first, self._filled))
        return cached_attention(q, own, self._visible_prompts(rows, k.shape[1], k.device), kind)

    def drop(self, of_rows: Compaction, of_prompts: Compaction) -> None:
        self._own = [of_rows.apply(buffer) for buffer in self._own]
        self._prompts = [of_prompts.apply(buffer) for buffer in self._prompts]
