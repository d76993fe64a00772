"""Several prompts' samples, decoded side by side. It needs no code for an architecture: the self-check tries each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loratune.model.batch import IGNORED, Batch, pack
from loratune.model.decoding.cache import Cache
from loratune.model.decoding.rows import Rows
from loratune.model.network import Network
from loratune.system.pinning import to_device


class _Untrained(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray


def _packed(starts: list[np.ndarray], share_prefix: bool) -> Batch:
    """With a single target, since a placement's pass ends in log-probabilities. Nobody reads it."""
    batch = pack([_Untrained(ids, np.full_like(ids, IGNORED)) for ids in starts], share_prefix=share_prefix)
    first = torch.zeros(1, dtype=torch.int64)
    return replace(batch, host=batch.host._replace(positions=first, targets=first))


class Decoder:
    """A prompt but for its last token is read once, packed as in training. That token is its rows' first step.

    Prompts come longest first, and `counts` has the number of rows of each.
    """

    def __init__(
        self, network: Network, prompts: Sequence[Sequence[int]], counts: Sequence[int], most_steps: int
    ) -> None:
        self._network = network
        self._starts = [np.array(prompt[:-1], dtype=np.int64) for prompt in prompts]
        prompt_of_row = np.repeat(np.arange(len(prompts)), counts)
        lengths = np.array([len(start) for start in self._starts])
        self._cache = Cache(Rows(prompt_of_row, lengths), most_steps, network.model.config)
        self._positions = self._on_device(lengths[prompt_of_row])
        self._tokens = self._on_device(np.array([prompt[-1] for prompt in prompts])[prompt_of_row])

    def _on_device(self, values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self._network.device)

    def _prompt_ranges(self, batch_tokens: int) -> Iterator[range]:
        first = tokens = 0
        lengths = [len(start) for start in self._starts if len(start)]
        for index, length in enumerate(lengths):
            if tokens and tokens + length > batch_tokens:
                yield range(first, index)
                first, tokens = index, 0
            tokens += length
        if tokens:
            yield range(first, len(lengths))

    @torch.no_grad()
    def read_prompts(self, run: Callable[[list[Batch]], object], batch_tokens: int) -> None:
        """`run` takes the micro-batches through the network, in any order."""
        network = self._network
        batches = []
        for prompts in self._prompt_ranges(batch_tokens):
            batches.append(_packed([self._starts[index] for index in prompts], network.shortcuts.shared_prefix))
            self._cache.expect(batches[-1], prompts.start)

        # A layer in pieces would not show its attention's keys at once.
        recomputed_layers = network.recomputed_layers
        network.recomputed_layers = 0
        try:
            with self._cache.in_use():
                run(batches)
        finally:
            network.recomputed_layers = recomputed_layers

    def logits(self) -> Tensor:
        """For each row's next token: [rows, vocabulary]. Call `advance` before the next time."""
        with self._cache.in_use():
            return self._network.decode(self._tokens, self._positions)

    def advance(self, tokens: Tensor) -> None:
        """Go on with these tokens: [rows]."""
        self._tokens = tokens
        self._positions = self._positions + 1

    def drop(self, is_dropped: Sequence[bool]) -> list[int]:
        """After `advance`, and not all of them. Returns the former place of each row that stays."""
        order = self._cache.drop(np.array(is_dropped))
        places = self._on_device(order)
        self._tokens = self._tokens[places]
        self._positions = self._positions[places]
        return order.tolist()
