"""Two ways to take a wave of samples to their ends: on our decoder, or on transformers' `generate`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, groupby

import torch
from torch import Tensor

from loratune.generate.picking import Picker
from loratune.generate.sample import Sample
from loratune.generate.sampling import Sampling
from loratune.generate.stops import Stops
from loratune.model.decoding.decoder import Decoder
from loratune.model.network import Reached
from loratune.placement.placed import PlacedModel
from loratune.system.pinning import pinned_empty

_LEAST_BATCH_TOKENS = 2048  # reading prompts keeps far less for each token than training does


@dataclass(frozen=True)
class Request:
    """What holds for all the waves of one call."""

    sampling: Sampling
    stops: Stops
    on_token: Callable[[Sample], None]
    is_late: Callable[[], bool]


class _Picked:
    """One step's tokens, on their way to the host."""

    def __init__(self, picked: Tensor, samples: list[Sample]) -> None:
        self._samples = samples
        self._picked = picked
        self._arrived = None
        if picked.is_cuda:
            self._picked = pinned_empty(picked.shape, picked.dtype).copy_(picked, non_blocking=True)
            self._arrived = torch.cuda.current_stream(picked.device).record_event()

    def deliver(self, request: Request) -> None:
        if self._arrived:
            self._arrived.synchronize()
        tokens, are_finite = self._picked.tolist()
        for sample, token, is_finite in zip(self._samples, tokens, are_finite, strict=True):
            if not sample.is_done:
                sample.add(token, is_finite, request.stops)
                request.on_token(sample)


def _decoder(model: PlacedModel, samples: list[Sample]) -> Decoder:
    groups = [list(own) for _, own in groupby(samples, key=lambda sample: id(sample.prompt))]
    prompts = [group[0].prompt for group in groups]
    decoder = Decoder(model.network, prompts, [len(group) for group in groups], max(each.limit for each in samples))
    decoder.read_prompts(model.placement.logprobs, max(_LEAST_BATCH_TOKENS, model.plan.micro_batch_tokens))
    return decoder


def on_our_decoder(model: PlacedModel, samples: list[Sample], request: Request) -> None:
    """A card never waits for the host: a step's tokens are read once the next step is in its queue.

    So a row runs one step past its end. Where a step streams all the weights, that would cost more than the wait.
    """
    device = model.network.device
    steps_ahead = 1 if device.type == "cuda" and model.plan.tiers is None else 0
    decoder = _decoder(model, samples)
    picker = Picker(samples, request.sampling, device)
    unread: list[_Picked] = []

    for steps in count(1):
        picked = picker.pick(decoder.logits())
        decoder.advance(picked[0])
        unread.append(_Picked(picked, samples))
        if len(unread) > steps_ahead:
            unread.pop(0).deliver(request)

        is_dropped = [sample.has_ended or sample.limit == steps for sample in samples]
        if all(is_dropped) or request.is_late():
            break
        if any(is_dropped):
            rows = decoder.drop(is_dropped)
            picker.keep(rows)
            samples = [samples[row] for row in rows]

    for last in unread:
        last.deliver(request)


def on_transformers(model: PlacedModel, samples: list[Sample], request: Request) -> None:
    """For one prompt's samples, which need no padding, in a model that our decoder cannot run."""
    device = model.network.device
    picker = Picker(samples, request.sampling, device)

    def pick(ids: Tensor, logits: Tensor) -> Tensor:
        picked = picker.pick(logits)
        _Picked(picked, samples).deliver(request)
        if all(sample.is_done for sample in samples) or request.is_late():
            raise Reached
        return torch.zeros_like(logits).scatter_(1, picked[0, :, None], 1.0)

    ids = torch.tensor([list(samples[0].prompt)] * len(samples), device=device)
    with suppress(Reached):
        model.network.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=samples[0].limit,
            eos_token_id=None,
            use_cache=True,
            do_sample=False,
            repetition_penalty=1.0,
            logits_processor=[pick],
        )
