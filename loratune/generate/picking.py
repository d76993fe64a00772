"""From logits to tokens, on the device. Each row's chance comes from its own seed."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from loratune.generate.sample import Sample
from loratune.generate.sampling import Sampling
from loratune.system.pinning import to_device


def _filters(sampling: Sampling) -> list[Callable[..., Tensor]]:
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    filters: list[Callable[..., Tensor]] = []
    if sampling.top_k:
        filters.append(TopKLogitsWarper(int(sampling.top_k)))
    if sampling.top_p < 1:
        filters.append(TopPLogitsWarper(sampling.top_p))
    return filters


class Picker:
    """The options mean what transformers' do, and apply in the same order."""

    def __init__(self, samples: Sequence[Sample], sampling: Sampling, device: torch.device) -> None:
        self._sampling = sampling
        self._device = device
        self._filters = _filters(sampling)
        self._generators = [np.random.default_rng(sample.seed) for sample in samples]
        self._seen: Tensor | None = None  # [rows, tokens], for the repetition penalty
        if sampling.repetition_penalty != 1:
            longest = max(len(sample.prompt) for sample in samples)
            self._seen = self._on_device(np.stack([np.resize(sample.prompt, longest) for sample in samples]))

    def _on_device(self, values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self._device)

    def _penalized(self, logits: Tensor, seen: Tensor) -> Tensor:
        penalty = self._sampling.repetition_penalty
        own = logits.gather(1, seen)
        return logits.scatter(1, seen, torch.where(own < 0, own * penalty, own / penalty))

    def _drawn(self, logits: Tensor) -> Tensor:
        """The token at which the running sum of probabilities reaches a uniform draw from (0, 1]."""
        if self._sampling.temperature != 1:
            logits = (logits - logits.amax(-1, keepdim=True)).div_(self._sampling.temperature)
        for keep_the_likely in self._filters:
            logits = keep_the_likely(None, logits)
        # A card sums in no fixed order. In fp32 the sum could then rise at a token that has no chance.
        totals = logits.softmax(-1).double().cumsum_(-1)
        draws = np.array([[1 - generator.random()] for generator in self._generators])
        tokens = torch.searchsorted(totals, self._on_device(draws) * totals[:, -1:])
        return tokens[:, 0].clamp_(max=logits.shape[1] - 1)  # past the end if the logits are NaN

    def pick(self, logits: Tensor) -> Tensor:
        """From [rows, vocabulary] to [2, rows]: the tokens, and whether each row's logits were finite."""
        logits = logits.float()
        if self._seen is not None:
            logits = self._penalized(logits, self._seen)
        if self._sampling.temperature:
            tokens = self._drawn(logits)
        else:
            tokens = logits.argmax(-1)
        if self._seen is not None:
            self._seen = torch.cat([self._seen, tokens[:, None]], 1)
        return torch.stack([tokens, logits.amax(-1).isfinite().long()])

    def keep(self, rows: list[int]) -> None:
        self._generators = [self._generators[row] for row in rows]
        if self._seen is not None:
            self._seen = self._seen[self._on_device(np.array(rows))]
