"""The row behind each sequence, as the functions of `rewards` and `metrics` get it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from loratune.data.readers.rows import Row
from loratune.data.shapes.chat import listed_messages
from loratune.data.shapes.columns import find_key
from loratune.data.shapes.dialects import MESSAGE
from loratune.data.shapes.messages import is_message
from loratune.data.shapes.prompts import given_prompt
from loratune.data.shapes.values import as_text, is_empty
from loratune.data.store import Examples
from loratune.data.tokenizing.prompts import stop_strings, stop_token_ids
from loratune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

EXPECTED = "expected"  # a column that is added: the row's own answer


def _unwrapped(answer: object) -> object:
    """An answer that is given as messages is what the last of them says."""
    last = (listed_messages(answer) or [answer])[-1]
    return MESSAGE.read(last, []).get("content") if is_message(last) else answer


def answer_text(answer: object) -> str | None:
    """What a reply is compared with: a list or an object as its JSON. None for an empty cell."""
    answer = _unwrapped(answer)
    if is_empty(answer):
        return None
    if isinstance(answer, list | dict):
        return json.dumps(answer, ensure_ascii=False)
    return as_text(answer, "").strip()


class PromptAndColumns(NamedTuple):
    prompt: str | list[Any]  # a text, or a conversation
    columns: Row  # all but one that is called `prompt`, as in TRL


class RowColumns:
    """Reads the sources again, once, and keeps the rows in memory."""

    def __init__(self, examples: Examples, tokenizer: PreTrainedTokenizerBase) -> None:
        self._examples = examples
        self._tokenizer = tokenizer
        self._stop_ids = stop_token_ids(tokenizer)
        self._stop_strings = stop_strings(tokenizer)
        self._rows: list[Row] = []
        for row in examples.source_rows(list(range(len(examples)))):
            if row.columns is None:
                raise InputError(f"{row.source} changed while it was being read. Run it again once that is saved.")
            self._rows.append(row.columns)

        names = dict.fromkeys(name for row in self._rows for name in row if name != "prompt")
        if not examples.is_prompts or any(self._answer(index) is not None for index in range(len(examples))):
            names[EXPECTED] = None
        self.names = list(names)

    def reply_text(self, ids: Sequence[int]) -> str:
        """As TRL decodes it: without special tokens, and with the whitespace at its ends."""
        kept = [token for token in ids if token not in self._stop_ids]
        text = self._tokenizer.decode(kept, skip_special_tokens=True)
        for marker in self._stop_strings:
            text = text.partition(marker)[0]
        return text

    def _layout(self, index: int) -> dict[str, str]:
        """Role -> key in the sequence's row."""
        keys = {role: find_key(name, self._rows[index]) for role, name in self._examples.roles(index).items()}
        return {role: key for role, key in keys.items() if key is not None}

    def _answer(self, index: int) -> object:
        """Of a prompt, its row's answer. Of any other sequence, its last reply as that is trained."""
        if not self._examples.is_prompts:
            _, reply = self._examples.last_reply(index) or ([], [])
            return self.reply_text(reply).strip()
        row = self._rows[index]
        layout = self._layout(index)
        if "completion" in layout:
            return _unwrapped(row[layout["completion"]])
        return given_prompt(row, layout).reply

    def __getitem__(self, index: int) -> PromptAndColumns:
        row = self._rows[index]
        prompt = given_prompt(row, self._layout(index)).prompt
        if prompt is None:  # the row has token ids, or a prompt within each of its replies
            prompt_ids, _ = self._examples.last_reply(index) or ([], [])
            prompt = self._tokenizer.decode(prompt_ids)
        return PromptAndColumns(prompt, {EXPECTED: self._answer(index)} | row)
