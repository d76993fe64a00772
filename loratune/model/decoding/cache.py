"""All that is kept of earlier tokens, and how the modules that mix tokens find it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from loratune.kernels.attention import Attention
from loratune.model.batch import Batch
from loratune.model.decoding.attention_cache import AttentionCache
from loratune.model.decoding.mixer_states import MixerStates
from loratune.model.decoding.rows import Rows, on_any_device


@dataclass(frozen=True)
class _PromptBatch:
    first_prompt: int
    sources: Callable[[torch.device], Tensor]  # [its prompts, longest prompt of all]: the row of each token


class Cache:
    """While a batch is running it takes in prompts. Otherwise the network is decoding a token for each row."""

    def __init__(self, rows: Rows, most_steps: int, model_config: Any) -> None:
        self.rows = rows
        self.mixer_states = MixerStates(model_config)
        self._most_steps = most_steps
        self._batches: dict[int, _PromptBatch] = {}  # by the batch's id
        # Layers may share a module, so an attention is known by its module and by which of its calls it is.
        self._attentions: dict[tuple[nn.Module, int], AttentionCache] = {}
        self._calls: Counter[tuple[nn.Module, int]] = Counter()  # by module and by the id of the running batch

    def expect(self, batch: Batch, first_prompt: int) -> None:
        """This batch will bring some prompts in a run, from this one on."""
        longest = self.rows.longest_prompt
        sources = np.stack([np.pad(own, (longest - len(own), 0)) for own in batch.rows_of_sequences()])
        self._batches[id(batch)] = _PromptBatch(first_prompt, on_any_device(sources))

    def first_prompt(self, batch: Batch) -> int:
        return self._batches[id(batch)].first_prompt

    def _attention(self, module: nn.Module, batch: Batch | None, kind: Attention) -> AttentionCache:
        key = module, self._calls[module, id(batch)]
        self._calls[module, id(batch)] += 1
        if key not in self._attentions:
            self._attentions[key] = AttentionCache(kind.window, self._most_steps)
        return self._attentions[key]

    def add_prompts(self, module: nn.Module, k: Tensor, v: Tensor, batch: Batch, kind: Attention) -> None:
        own = self._batches[id(batch)]
        self._attention(module, batch, kind).add_prompts(k, v, own.sources(k.device), own.first_prompt, self.rows)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, kind: Attention) -> Tensor:
        return self._attention(module, None, kind).attend(q, k, v, self.rows, kind)

    def drop(self, is_dropped: np.ndarray) -> np.ndarray:
        """Forget some rows, and the prompts that have none left. Returns the former place of each row that stays."""
        self.rows, of_rows, of_prompts = self.rows.without(is_dropped)
        for attention in self._attentions.values():
            attention.drop(of_rows, of_prompts)
        self.mixer_states.drop(of_rows)
        return of_rows.order

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around the prompts' way through the network, and around each step."""
        self._calls.clear()
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)


_running: ContextVar[Cache | None] = ContextVar("running_cache", default=None)


def running_cache() -> Cache | None:
    """None in training, and in transformers' own `generate`."""
    return _running.get()
