"""From a chat or a text to sequences: token ids, and labels that say which are trained."""

from __future__ import annotations

import json
import re
from array import array
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from loratune.data.shapes.chat import Chat
from loratune.data.store import IGNORED, Ids, TokenSequence
from loratune.data.tokenizing.round_trip import check_round_trip, reads_ordinary_text
from loratune.data.tokenizing.template import Template, tool_losses
from loratune.data.tokenizing.template_source import reads_variable
from loratune.data.tokenizing.text_ids import NOWHERE, TextIds
from loratune.data.tokenizing.tokenizer import start_ids
from loratune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_UNTRAINED = array("i", [IGNORED])
_SPECIAL = "the text holds {}, which becomes that special token. Remove it unless you mean that"
_UNKNOWN = "the tokenizer has no token for part of the text, which becomes {}. Add it with `new_tokens`, or remove it"
_LONG_PROMPT = (
    "since its prompt has over {:,} tokens. Raise `max_length`, or if the model has too few positions for that, "
    "lower `max_new_tokens`"
)
_UNREAD = "`chat_template_kwargs` has `{}`, which the chat template does not read"


@dataclass
class Encoded:
    """What one row becomes."""

    sequences: list[TokenSequence] = field(default_factory=list)
    too_long: int = 0  # for a row that lost targets to max_length, a length that it reaches
    warnings: list[str] = field(default_factory=list)
    fault: str = ""  # why a row with replies has no sequences, as in "since ..."
    desirable: bool = True  # a rated reply's label
    is_rendered_chat: bool = False  # a text that the chat template was applied to beforehand


class Encoder:
    """Encodes rows and prompts alike, so that a model is asked as it was trained."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int) -> None:
        self.tokenizer = tokenizer
        self._max_length = max_length
        self._ids = TextIds(tokenizer)
        self._start = array("i", start_ids(tokenizer))
        self._has_tool_template = isinstance(tokenizer.chat_template, dict)
        self._templates = lru_cache(64)(self._make_template)
        # A tokenizer that fails on ordinary text may still be right for this data, so the data decides.
        self._is_doubtful = not reads_ordinary_text(tokenizer)
        has_other_use = tokenizer.unk_token in (tokenizer.eos_token, tokenizer.bos_token, tokenizer.pad_token)
        self._unknown_id: int | None = None if has_other_use else tokenizer.unk_token_id

    def _make_template(self, with_tools: bool, kwargs_json: str) -> Template:
        return Template(self.tokenizer, with_tools, json.loads(kwargs_json))

    @property
    def template(self) -> Template:
        """The template of a chat that has no tools or settings of its own."""
        return self._templates(False, "{}")

    def _template_for(self, chat: Chat) -> Template:
        with_tools = self._has_tool_template and bool(chat.tools)
        if not chat.template_kwargs:
            return self._templates(with_tools, "{}")
        template = self._templates(with_tools, json.dumps(chat.template_kwargs))
        for name in chat.template_kwargs:
            if not reads_variable(template.source, name):
                chat.warnings.append(_UNREAD.format(name))
        return template

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, tokens))) if tokens else NOWHERE

    @cached_property
    def _cuts(self) -> re.Pattern[str]:
        return self._ids.cuts_before(self.template.markers())

    @cached_property
    def _template_if_sound(self) -> Template | None:
        """Plain text needs no template, but may have been rendered with it."""
        try:
            return self.template
        except InputError:
            return None

    def _has_end_token(self, text: str) -> bool:
        """Templates write a line break after the end token, and may have one other than the tokenizer's."""
        template = self._template_if_sound
        tokens = template.end_tokens if template else (self.tokenizer.eos_token,)
        return text.rstrip().endswith(tokens)

    def _end(self, ids: Ids, text: str) -> None:
        """Add the end token to a text's ids, unless the text has one."""
        end = self.tokenizer.eos_token_id
        if end is not None and end not in ids[-1:] and not self._has_end_token(text):
            ids.append(end)

    def _check_tokenizer(self, texts: list[str]) -> None:
        if self._is_doubtful:
            for text in texts:
                check_round_trip(self.tokenizer, text)

    def _unknown_warnings(self, ids: Ids) -> list[str]:
        if self._unknown_id is not None and self._unknown_id in ids:
            return [_UNKNOWN.format(self.tokenizer.unk_token)]
        return []

    def _remove_typed_end_tokens(self, chat: Chat, template: Template) -> None:
        """Data made for other trainers may end each reply with the end token, which the template adds again."""
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                continue
            text = message["content"].rstrip()
            for token in template.end_tokens:
                if text.endswith(token):
                    chat.messages[index] = message | {"content": text.removesuffix(token)}
                    break

    def chat(self, chat: Chat) -> Encoded:
        """One sequence, or more where the template rewrites earlier turns, so that each has its own context."""
        self._check_tokenizer([message["content"] for message in chat.messages])
        template = self._template_for(chat)
        self._remove_typed_end_tokens(chat, template)

        sequences: list[TokenSequence] = []
        too_long = 0
        for context, reply in template.turns(chat):
            before = self._ids.of_chat(context, self._cuts)
            ids = self._ids.of_chat(context + reply, self._cuts)
            if ids[: len(before)] != before:  # a token spans the border, but at inference the context comes alone
                ids = before + self._ids.of_continuation(reply)
            if len(ids) > self._max_length:
                too_long = len(ids)
                ids = ids[: self._max_length]
            if len(before) >= self._max_length:
                break

            labels = _UNTRAINED * len(before) + ids[len(before) :]
            if sequences and _starts_with(before, sequences[-1].input_ids):
                earlier = sequences.pop().labels
                labels[: len(earlier)] = earlier
            sequences.append(TokenSequence(ids, labels))

        for message in chat.messages:
            special = self._special_tokens.search(message["content"])
            if special:
                chat.warnings.append(_SPECIAL.format(special[0]))
        if sequences:
            chat.warnings += self._unknown_warnings(sequences[-1].input_ids)
        return Encoded(sequences, too_long, chat.warnings)

    def text(self, text: str) -> Encoded:
        """Windows in which every token is a target once: each starts with the last token of the one before."""
        if not text.strip():
            return Encoded()
        ids = self.text_prompt(text)
        self._end(ids, text)

        first = ids[: self._max_length]
        windows = [TokenSequence(first, first)]
        start = self._start[: self._max_length - 2]
        stride = self._max_length - len(start) - 1
        for position in range(self._max_length, len(ids), stride):
            context = start + ids[position - 1 : position]
            targets = ids[position : position + stride]
            windows.append(TokenSequence(context + targets, _UNTRAINED * len(context) + targets))

        template = self._template_if_sound
        is_rendered_chat = template is not None and template.wrote(text)
        return Encoded(windows, warnings=self._unknown_warnings(ids), is_rendered_chat=is_rendered_chat)

    def continuation(self, start: str, end: str) -> Encoded:
        """One sequence of plain text, in which `end` and the end token are trained."""
        before = self.text_prompt(start)
        targets = self._ids.of_continuation(end)
        self._end(targets, end)
        ids = before + targets
        too_long = len(ids) if len(ids) > self._max_length else 0
        if len(before) >= self._max_length:
            return Encoded(too_long=too_long)
        labels = _UNTRAINED * len(before) + targets
        sequence = TokenSequence(ids[: self._max_length], labels[: self._max_length])
        return Encoded([sequence], too_long, self._unknown_warnings(ids))

    def prompt(self, prompt: Chat | str) -> Encoded:
        """One sequence with nothing trained, for the model to reply to. A prompt is never cut short."""
        warnings = [] if isinstance(prompt, str) else prompt.warnings
        template = self._template_if_sound
        if isinstance(prompt, Chat) and len(prompt.messages) == 1 and template:
            text = prompt.messages[0]["content"]
            prompt = text if template.wrote(text) else prompt  # as data for TRL often is
        ids = self.text_prompt(prompt) if isinstance(prompt, str) else self.chat_prompt(prompt)
        if not ids:
            return Encoded(fault="since its prompt is empty")
        if len(ids) > self._max_length:
            return Encoded(fault=_LONG_PROMPT.format(self._max_length))
        is_rendered_chat = isinstance(prompt, str) and template is not None and template.wrote(prompt)
        sequence = TokenSequence(ids, _UNTRAINED * len(ids))
        return Encoded([sequence], warnings=warnings + self._unknown_warnings(ids), is_rendered_chat=is_rendered_chat)

    def chat_prompt(self, chat: Chat) -> Ids:
        """The context that training would give the chat's next reply."""
        self._check_tokenizer([message["content"] for message in chat.messages])
        template = self._template_for(chat)
        self._remove_typed_end_tokens(chat, template)
        context = template.render(chat.messages, chat.tools, prompt=True)
        chat.warnings += tool_losses(chat.tools, context)
        return self._ids.of(context)

    def text_prompt(self, text: str) -> Ids:
        """The text as a document's start: after one start token, if the tokenizer uses one."""
        self._check_tokenizer([text])
        ids = self._ids.of(text)
        return ids if _starts_with(ids, self._start) else self._start + ids


def _starts_with(ids: Ids, start: Ids) -> bool:
    return ids[: len(start)] == start
