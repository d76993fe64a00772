"""Replies from the placed model, through transformers' generate, ending where training taught them to."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loratune.data import stop_strings, stop_token_ids
from loratune.errors import InputError
from loratune.generate.sampling import Sampling
from loratune.kernels.choosing.choice import compiling
from loratune.placement import Group
from loratune.placement.placed import PlacedModel
from loratune.system.terminal import progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

OnText = Callable[[str], None]

_MOST_ROWS = 32
_FEWEST_TOKENS = 2048  # generating keeps far less for each token than training does


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut: bool  # by a limit, before the model ended it

    def __str__(self) -> str:
        return f"{self.text} ..." if self.is_cut else self.text


@contextmanager
def _own_random_state(device: torch.device, seed: int) -> Iterator[None]:
    # Not torch.manual_seed, which also seeds every other card.
    cards = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cards):
        generator = torch.cuda.default_generators[device.index] if cards else torch.default_generator
        generator.manual_seed(seed)
        yield


class _Deadline:
    """One of transformers' stopping criteria. Ranks stop at the same token, since they may share the weights."""

    def __init__(self, seconds: float, group: Group) -> None:
        self._end = time.monotonic() + seconds
        self._group = group

    def __call__(self, input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        (is_late,) = self._group.largest(time.monotonic() > self._end)
        return torch.full((len(input_ids),), bool(is_late), device=input_ids.device)


class ReplyGenerator:
    """With `continues_text`, a reply keeps the whitespace at its ends, since it joins on to its prompt."""

    def __init__(self, model: PlacedModel, tokenizer: "PreTrainedTokenizerBase", continues_text: bool = False) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._continues_text = continues_text
        self._stop_ids = stop_token_ids(tokenizer)
        self._stop_strings = stop_strings(tokenizer)

    def decode(self, ids: list[int]) -> Reply:
        """The text before the first end token or end marker."""
        end = next((place for place, token in enumerate(ids) if token in self._stop_ids), len(ids))
        whole = self._tokenizer.decode(ids[:end])
        text = whole
        for marker in self._stop_strings:
            text = text.partition(marker)[0]
        is_cut = end == len(ids) and text == whole
        return Reply(text if self._continues_text else text.strip(), is_cut)

    def _batches(self, prompts: list[list[int]], new_tokens: int) -> Iterator[list[int]]:
        """The prompts' indices, longest first, in batches that fit the plan's memory."""
        # Prompts are padded on the left. A hybrid, or a model that cannot be packed, may carry state from there.
        network = self._model.network
        most = _MOST_ROWS if network.shortcuts.packing and not network.mixers else 1
        budget = max(_FEWEST_TOKENS, 4 * self._model.plan.micro_batch_tokens)
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        while order:
            longest = len(prompts[order[0]]) + new_tokens
            size = max(1, min(most, budget // longest))
            yield order[:size]
            order = order[size:]

    def _room_after(self, prompt_tokens: int, wanted: int) -> int:
        """How many new tokens the model has positions for."""
        spec = self._model.network.spec
        positions = getattr(spec.text_config, "max_position_embeddings", 0) or 0
        if positions <= 0:
            return wanted
        limit = max(positions, spec.max_length)
        if prompt_tokens >= limit:
            raise InputError(f"A prompt has {prompt_tokens} tokens, and the model has {limit} positions. Shorten it.")
        return min(wanted, limit - prompt_tokens)

    def _generate(self, prompts: list[list[int]], sampling: Sampling, **options: object) -> list[list[int]]:
        network = self._model.network
        width = max(map(len, prompts))
        pad = self._stop_ids[0] if self._stop_ids else 0
        ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts])  # [prompts, width]
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        if self._stop_strings:
            options |= {"stop_strings": self._stop_strings, "tokenizer": self._tokenizer}
        output = network.generate(
            input_ids=ids.to(network.device),
            attention_mask=mask.to(network.device),
            max_new_tokens=self._room_after(width, sampling.max_new_tokens),
            eos_token_id=self._stop_ids or None,
            pad_token_id=pad,
            use_cache=True,
            **options,
            **sampling.options(),
        )  # [prompts, width + new tokens]
        return output[:, width:].tolist()

    def replies(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        on_text: OnText | None = None,
        seconds: float | None = None,
    ) -> list[Reply]:
        """`on_text` gets a single reply piece by piece. After `seconds`, replies are cut where they are."""
        options: dict[str, object] = {}
        if on_text:
            options["streamer"] = _Streamer(self.decode, on_text)
        if seconds is not None:
            options["stopping_criteria"] = [_Deadline(seconds, self._model.group)]

        replies: dict[int, Reply] = {}
        with (
            _own_random_state(self._model.network.device, sampling.seeded().seed or 0),
            compiling(False),  # ops that were compiled for training would be compiled again for these shapes
            progress("Generating", len(prompts), hidden=on_text is not None) as advance,
        ):
            for batch in self._batches(prompts, sampling.max_new_tokens):
                generated = self._generate([prompts[index] for index in batch], sampling, **options)
                replies.update(zip(batch, map(self.decode, generated), strict=True))
                advance(len(batch))
        return [replies[index] for index in range(len(prompts))]


def reply(
    model: PlacedModel,
    tokenizer: "PreTrainedTokenizerBase",
    prompts: list[list[int]],
    sampling: Sampling,
    continues_text: bool,
    on_text: OnText | None,
) -> list[Reply]:
    """The same as a function, which can be sent to the process that holds the model."""
    return ReplyGenerator(model, tokenizer, continues_text).replies(prompts, sampling, on_text)


class _Streamer:
    """transformers' streamer protocol, for one prompt. The first call brings the prompt."""

    def __init__(self, decode: Callable[[list[int]], Reply], on_text: OnText) -> None:
        self._decode = decode
        self._on_text = on_text
        self._shown = 0
        self._ids: list[int] | None = None

    def put(self, tokens: Tensor) -> None:
        self._ids = [] if self._ids is None else self._ids + tokens.flatten().tolist()
        self._show(self._decode(self._ids).text.rstrip("\ufffd"))  # half a character waits for its other half

    def end(self) -> None:
        self._show(self._decode(self._ids or []).text)

    def _show(self, text: str) -> None:
        if len(text) > self._shown:
            self._on_text(text[self._shown :])
            self._shown = len(text)
