"""From prompts' token ids to sampled token ids, on the placed model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loratune.generate.sampling import Sampling
from loratune.generate.stops import Stops
from loratune.kernels.choosing.choice import compiling
from loratune.placement.placed import PlacedModel


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # up to and with the token that ended it
    is_cut: bool  # by a limit, before the model ended it


def _completion(ids: list[int], stops: Stops) -> Completion:
    for length in range(1, len(ids) + 1):
        if stops.end(ids[:length]):
            return Completion(ids[:length], False)
    return Completion(ids, True)


def _samples(
    model: PlacedModel, prompt: Sequence[int], seeds: Sequence[int], sampling: Sampling, stops: Stops
) -> list[Completion]:
    device = model.network.device
    draws = np.stack([np.random.default_rng(seed).random(sampling.max_new_tokens, np.float32) for seed in seeds])

    def pick(ids: Tensor, logits: Tensor) -> Tensor:
        if not sampling.temperature:
            return logits
        totals = (logits / sampling.temperature).softmax(-1).cumsum(-1)
        draw = torch.tensor(draws[:, ids.shape[1] - len(prompt), None], device=device)
        tokens = torch.searchsorted(totals, (1 - draw) * totals[:, -1:])
        return torch.zeros_like(logits).scatter_(1, tokens, 1.0)

    ids = torch.tensor([list(prompt)] * len(seeds), device=device)
    output = model.network.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=sampling.max_new_tokens,
        eos_token_id=list(stops.ids) or None,
        pad_token_id=0,
        use_cache=True,
        do_sample=False,
        repetition_penalty=1.0,
        logits_processor=[pick],
    )
    return [_completion(row, stops) for row in output[:, len(prompt) :].tolist()]


def complete(
    model: PlacedModel,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[Sequence[int]],
    sampling: Sampling,
    stops: Stops,
) -> list[list[Completion]]:
    """For each prompt, a completion for each of its seeds.

    A completion depends on its prompt and its seed alone, and not on the others, but for rounding.
    Ranks may bring different prompts, unless they share the weights.
    """
    with compiling(False):
        return [_samples(model, prompt, own, sampling, stops) for prompt, own in zip(prompts, seeds, strict=True)]
