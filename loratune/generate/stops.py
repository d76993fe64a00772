"""Where a reply ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loratune.data import stop_strings, stop_token_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Stops:
    ids: Sequence[int] = ()
    strings: Sequence[str] = ()  # these need the tokenizer
    tokenizer: "PreTrainedTokenizerBase | None" = None

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase", strings: Sequence[str] = ()) -> "Stops":
        """Where training taught replies to end, and at these strings too."""
        return cls(stop_token_ids(tokenizer), [*stop_strings(tokenizer), *strings], tokenizer)

    def text(self, ids: Sequence[int]) -> str:
        """A reply's text, before its first stop."""
        assert self.tokenizer is not None
        end = next((place for place, token in enumerate(ids) if token in self.ids), len(ids))
        text = self.tokenizer.decode(ids[:end])
        starts = [text.index(string) for string in self.strings if string in text]
        return text[: min(starts, default=len(text))]

    def end(self, ids: Sequence[int]) -> bool:
        """Whether a reply ends with its latest token."""
        if ids[-1] in self.ids:
            return True
        if not self.strings:
            return False
        assert self.tokenizer is not None
        # A token has at least a byte. The first may lose its space or be half a character, so one more is read.
        longest = max(len(string.encode()) for string in self.strings)
        tail = self.tokenizer.decode(ids[-longest - 1 :])
        return any(string in tail for string in self.strings)

    def before_a_possible_stop(self, text: str) -> str:
        """The text, less an end of it that may turn out to begin a stop string."""
        longest = max(map(len, self.strings), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            if any(string.startswith(text[start:]) for string in self.strings):
                return text[:start]
        return text
