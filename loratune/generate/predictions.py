"""The model's greedy answer for the last reply of each example, beside the example's own."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from loratune.config import Config
from loratune.data import Examples
from loratune.errors import InputError
from loratune.generate.replies import Reply, ReplyGenerator
from loratune.generate.sampling import Sampling
from loratune.placement.placed import PlacedModel

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Prediction:
    index: int  # of its sequence among the examples
    prompt: str
    expected: str | None  # None if the row has only a prompt
    tuned: Reply
    base: Reply | None  # without the adapter, if that was asked for

    def to_line(self) -> dict[str, str | bool | None]:
        """Its own part of a line of predictions.jsonl."""
        line: dict[str, str | bool | None] = {"prompt": self.prompt, "expected": self.expected}
        line |= {"prediction": self.tuned.text, "cut": self.tuned.is_cut}
        if self.base is not None:
            line |= {"base_prediction": self.base.text, "base_cut": self.base.is_cut}
        return line


def check_prompts(examples: Examples, purpose: str) -> None:
    """Refuse examples that give the model nothing to reply to."""
    if not any(map(examples.last_reply, range(len(examples)))):
        raise InputError(f"{purpose} needs examples with a prompt and a reply, and these have none. Do without it.")


def reply_limit(config: Config, examples: Examples, asked: int | None = None) -> int:
    """The most tokens in a reply: as asked for, or as the config says, or enough for any in the data."""
    if asked is not None:
        return Sampling(asked).max_new_tokens
    if "max_new_tokens" in config.model_fields_set:
        return config.max_new_tokens
    pairs = filter(None, map(examples.last_reply, range(len(examples))))
    return max(Sampling().max_new_tokens, 2 * max((len(expected) for _, expected in pairs), default=0))


def predict(
    model: PlacedModel,
    tokenizer: "PreTrainedTokenizerBase",
    examples: Examples,
    indices: Sequence[int],
    max_new_tokens: int,
    compare: bool,
    seconds: float | None = None,
) -> list[Prediction]:
    """Examples with no prompt are left out. `seconds` limits the time in all."""
    last_replies = {index: examples.last_reply(index) for index in indices}
    pairs = {index: pair for index, pair in last_replies.items() if pair is not None}
    prompts = [prompt for prompt, _ in pairs.values()]
    generator = ReplyGenerator(model, tokenizer)
    sampling = Sampling(max_new_tokens)
    seconds_each = seconds / 2 if seconds and compare else seconds

    tuned = generator.replies(prompts, sampling, seconds=seconds_each)
    base: Sequence[Reply | None] = [None] * len(pairs)
    if compare:
        with model.network.without_adapters():
            base = generator.replies(prompts, sampling, seconds=seconds_each)
    return [
        Prediction(index, tokenizer.decode(prompt), generator.text(expected), tuned_reply, base_reply)
        for (index, (prompt, expected)), tuned_reply, base_reply in zip(pairs.items(), tuned, base, strict=True)
    ]


def _as_json(row: object) -> object:
    """A table's cell may hold what JSON cannot, such as a date or NaN."""
    return json.loads(json.dumps(row, default=str), parse_constant=lambda name: None)


def prediction_lines(predictions: list[Prediction], examples: Examples) -> list[dict[str, Any]]:
    """The lines of predictions.jsonl. A row's own columns are nested, since they may have any names."""
    rows = examples.source_rows([each.index for each in predictions])
    return [
        {**prediction.to_line(), "source": row.source, "line": row.number, "columns": _as_json(row.columns)}
        for prediction, row in zip(predictions, rows, strict=True)
    ]


def match_scores(predictions: list[Prediction]) -> dict[str, float]:
    """exact_match and cut_replies, and the same as base_* if the base model answered too."""
    expected = [each.expected for each in predictions]
    answered = len(expected) - expected.count(None)
    answers = {
        "": [each.tuned for each in predictions],
        "base_": [each.base for each in predictions if each.base is not None],
    }
    scores: dict[str, float] = {}
    for prefix, replies in answers.items():
        if replies and answered:
            matches = [reply.text == text and not reply.is_cut for reply, text in zip(replies, expected, strict=True)]
            scores[f"{prefix}exact_match"] = sum(matches) / answered
        if replies:
            scores[f"{prefix}cut_replies"] = sum(reply.is_cut for reply in replies)
    return scores
