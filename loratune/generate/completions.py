"""From prompts' token ids to sampled token ids, on the placed model."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from loratune.errors import InputError, RunError
from loratune.generate.loops import Request, on_our_decoder, on_transformers
from loratune.generate.sample import Sample
from loratune.generate.sampling import Sampling
from loratune.generate.stops import Stops
from loratune.generate.waves import next_wave, room_for_caches
from loratune.kernels.choosing.choice import compiling
from loratune.model.spec import ModelSpec
from loratune.placement.memory import is_out_of_memory
from loratune.placement.placed import PlacedModel
from loratune.selfcheck.shortcuts import rope_threshold
from loratune.system.terminal import log


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # up to and with the token that ended it
    is_cut: bool  # by a limit, before the model ended it


def _limit(spec: ModelSpec, prompt_tokens: int, wanted: int) -> int:
    """How many new tokens the model has positions for."""
    if not prompt_tokens:
        raise InputError("A prompt has no tokens, so there is nothing to go on from. Write some text in it.")
    positions = getattr(spec.text_config, "max_position_embeddings", 0) or 0
    if positions <= 0:
        return wanted
    positions = max(positions, spec.max_length)
    if prompt_tokens >= positions:
        raise InputError(f"A prompt has {prompt_tokens} tokens, and the model has {positions} positions. Shorten it.")
    return min(wanted, positions - prompt_tokens)


def _deadline(seconds: float | None, model: PlacedModel) -> Callable[[], bool]:
    """Ranks that share the weights stop at the same token. Others may take different numbers of steps."""
    if seconds is None:
        return lambda: False
    end = time.monotonic() + seconds
    if not model.plan.shards_weights:
        return lambda: time.monotonic() > end
    return lambda: bool(model.group.largest(time.monotonic() > end)[0])


def _fits_our_decoder(spec: ModelSpec, sample: Sample) -> bool:
    """Past its threshold, RoPE depends on the longest row that is running."""
    threshold = rope_threshold(spec.text_config)
    has_fixed_rope = threshold is None or len(sample.prompt) + sample.limit <= threshold
    return spec.shortcuts.packing and spec.shortcuts.decoding and has_fixed_rope


def _run_wave(model: PlacedModel, wave: list[Sample], request: Request) -> int:
    """Returns how many of its samples were taken."""
    first = wave[0]
    if _fits_our_decoder(model.network.spec, first):
        on_our_decoder(model, wave, request)
        return len(wave)
    of_one_prompt = list(takewhile(lambda sample: sample.prompt is first.prompt, wave))
    on_transformers(model, of_one_prompt, request)
    return len(of_one_prompt)


def _run_all(model: PlacedModel, waiting: list[Sample], request: Request) -> None:
    room = room_for_caches(model)
    most_rows = len(waiting)
    while waiting:
        wave = waiting[: next_wave(model, waiting[:most_rows], room)]
        try:
            waiting = waiting[_run_wave(model, wave, request) :]
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if len(wave) == 1 or model.plan.shards_weights:  # the other ranks are in the middle of a pass
                raise RunError(
                    f"Out of memory while replying to a prompt of {len(wave[0].prompt):,} tokens. Shorten the prompt, "
                    "lower `max_new_tokens`, or lower `max_memory` so that fewer weights stay on the device."
                ) from error
            most_rows = len(wave) // 2
            log.warning(f"Out of memory while generating {len(wave)} replies at once. Going on with {most_rows}.")
            for sample in wave:
                sample.restart()


def complete(
    model: PlacedModel,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[Sequence[int]],
    sampling: Sampling,
    stops: Stops,
    on_token: Callable[[Sample], None] = lambda sample: None,
    seconds: float | None = None,
) -> list[list[Completion]]:
    """For each prompt, a completion for each of its seeds. After `seconds`, they are cut where they are.

    A completion depends on its prompt and its seed alone, and not on the others, but for rounding.
    Ranks may bring different prompts, unless they share the weights.
    """
    samples = []
    for prompt, own_seeds in zip(prompts, seeds, strict=True):
        ids = [int(token) for token in prompt]
        limit = _limit(model.network.spec, len(ids), sampling.max_new_tokens)
        samples.append([Sample(ids, seed, limit) for seed in own_seeds])

    longest_first = sorted((sample for own in samples for sample in own), key=lambda sample: -len(sample.prompt))
    request = Request(sampling, stops, on_token, _deadline(seconds, model))
    # Ops that were compiled for training would be compiled again for these shapes.
    with compiling(False), model.network.adapters_cast():
        _run_all(model, longest_first, request)
    return [[Completion(sample.ids, not sample.has_ended) for sample in own] for own in samples]
