"""Replies in text, ending where training taught them to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loratune.generate.completions import complete
from loratune.generate.sample import Sample
from loratune.generate.sampling import Sampling
from loratune.generate.stops import Stops
from loratune.placement.placed import PlacedModel
from loratune.system.terminal import progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

OnText = Callable[[str], None]


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut: bool  # by a limit, before the model ended it
    ids: list[int]  # up to and with the token that ended it

    def __str__(self) -> str:
        return f"{self.text} ..." if self.is_cut else self.text


class ReplyGenerator:
    """With `continues_text`, a reply keeps the whitespace at its ends, since it joins on to its prompt."""

    def __init__(
        self,
        model: PlacedModel,
        tokenizer: "PreTrainedTokenizerBase",
        continues_text: bool = False,
        stop: Sequence[str] = (),
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._continues_text = continues_text
        self._stops = Stops.of(tokenizer, stop)

    def _trimmed(self, text: str) -> str:
        return text if self._continues_text else text.strip()

    def text(self, ids: list[int]) -> str:
        """Up to the first end token or stop string."""
        return self._trimmed(self._stops.text(ids))

    def _settled(self, ids: list[int]) -> str:
        """The part of an unfinished reply that no later token can take back."""
        text = self._stops.text(ids).rstrip("\ufffd")  # half a character waits for its other half
        return self._trimmed(self._stops.before_a_possible_stop(text))

    def replies(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        on_text: OnText | None = None,
        seconds: float | None = None,
    ) -> list[Reply]:
        """`sampling.n` for each prompt, one after the other.

        `on_text` gets a single reply piece by piece. After `seconds`, replies are cut where they are.
        """
        seeds = sampling.seeds(len(prompts))
        stream = _Stream(on_text) if on_text else None
        with progress("Generating", sum(map(len, seeds)), hidden=stream is not None) as advance:

            def on_token(sample: Sample) -> None:
                if stream:
                    stream.show(self._settled(sample.ids))
                if sample.is_done:
                    advance(1)

            completions = complete(self._model, prompts, seeds, sampling, self._stops, on_token, seconds)
        replies = [Reply(self.text(each.ids), each.is_cut, each.ids) for own in completions for each in own]
        if stream:
            stream.show(replies[0].text)
        return replies


def reply(
    model: PlacedModel,
    tokenizer: "PreTrainedTokenizerBase",
    prompts: list[list[int]],
    sampling: Sampling,
    continues_text: bool,
    on_text: OnText | None,
) -> list[Reply]:
    """The same as a function, which can be sent to the process that holds the model."""
    return ReplyGenerator(model, tokenizer, continues_text, sampling.stop).replies(prompts, sampling, on_text)


class _Stream:
    """Passes on what is new in a growing text."""

    def __init__(self, on_text: OnText) -> None:
        self._on_text = on_text
        self._shown = 0

    def show(self, text: str) -> None:
        if len(text) > self._shown:
            self._on_text(text[self._shown :])
            self._shown = len(text)
