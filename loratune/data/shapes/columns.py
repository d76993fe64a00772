"""The kinds of row, the roles that their columns play, and the names that each role goes by."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from loratune.data.readers.rows import Row, RowError
from loratune.errors import InputError


class UnclearColumns(InputError):
    """The columns fit several shapes, or none. `proposals` are values for `columns`, the likeliest first."""

    def __init__(self, message: str, proposals: list[dict[str, str]] | None = None) -> None:
        super().__init__(message)
        self.proposals = proposals or []


@dataclass(frozen=True, eq=False)
class Kind:
    """A kind of row, by the roles of its columns."""

    title: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    is_chat: bool = False
    sequences_per_example: int = 1
    is_prompt: bool = False  # it has nothing to train on until the model has replied


_TEMPLATE_ROLES = ("system", "tools", "chat_template_kwargs")
_PROMPT_ROLES = ("input", "history", *_TEMPLATE_ROLES)

TOKENS = Kind("token ids", ("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks"))
MESSAGES = Kind("messages", ("messages",), _TEMPLATE_ROLES, is_chat=True)
COMPLETION = Kind("prompt and completion", ("prompt", "completion"), (*_PROMPT_ROLES, "reasoning"), is_chat=True)
TEXT = Kind("plain text", ("text",))
SUPERVISED = (TOKENS, MESSAGES, COMPLETION, TEXT)

PAIRS = Kind(
    "preference pairs",
    ("chosen", "rejected"),
    ("prompt", "messages", *_PROMPT_ROLES),
    is_chat=True,
    sequences_per_example=2,
)
RATED = (
    Kind("rated replies", ("prompt", "completion", "label"), _PROMPT_ROLES, is_chat=True),
    Kind("rated replies", ("messages", "label"), _TEMPLATE_ROLES, is_chat=True),
)
# Here `completion` is only the answer that the shipped rewards compare a reply with.
TEXT_PROMPTS = Kind("texts to continue", ("text",), ("completion",), is_prompt=True)
PROMPTS = (
    Kind("prompts", ("prompt",), (*_PROMPT_ROLES, "completion"), is_chat=True, is_prompt=True),
    Kind("prompts", ("messages",), (*_TEMPLATE_ROLES, "completion"), is_chat=True, is_prompt=True),
    TEXT_PROMPTS,
)

NAMES = {
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "completion_mask": ("completion_mask", "completion_masks", "loss_mask", "loss_masks", "label_mask"),
    "assistant_masks": ("assistant_masks", "assistant_mask", "assistant_tokens_mask"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user"),
    "completion": ("completion", "output", "answer", "response", "solution", "reply", "assistant"),
    "input": ("input", "context"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "text": ("text",),
    "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected"),
    "label": ("label", "kto_tag"),
}
# The providers' names. They count only where no usual name fits, since other data use some for other things.
EXPORT_NAMES = {
    "messages": ("contents", "chat_messages"),  # Gemini and Vertex; Claude's chat export
    "prompt": ("input_text", "text_input"),  # Vertex; the Gemini API
    "completion": ("output_text",),
    "system": ("systeminstruction", "system_instruction"),
    "tools": ("toolconfig", "tool_config"),  # Bedrock
}
_FORMAT_TITLES = {
    "conversations": "ShareGPT",
    "contents": "Gemini",
    "instruction": "Alpaca",
    "question": "question and answer",
}
# Columns with which other trainers change what is trained, or how much.
_STEERING = re.compile(
    r"(.*_)?(weights?|masks?)|train|trainable|loss|position_ids|seq_lengths|documents|tool_calls"
    r"|enable_thinking|reasoning_effort|system_message|chat_history|instructions"
)
_MOST_LAYOUTS = 1000


@lru_cache(1024)
def bare(name: str) -> str:
    """A column's name without differences of case and spacing."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def known_names(columns: Mapping[str, str] | None) -> set[str]:
    """Every name that a column with a role may have, given the config's `columns`."""
    names = {name for table in (NAMES, EXPORT_NAMES) for spellings in table.values() for name in spellings}
    return names | {bare(name) for name in (columns or {}).values()}


def config_line(columns: Mapping[str, str]) -> str:
    """The `columns` line of a config, ready to paste."""

    def quoted(name: str) -> str:
        if re.fullmatch(r"\w+", name) and bare(name) != "null":
            return name
        return json.dumps(name, ensure_ascii=False)

    return "columns: {" + ", ".join(f"{role}: {quoted(name)}" for role, name in columns.items()) + "}"


def find_key(name: str, keys: Collection[str]) -> str | None:
    """The key that spells `name`, exactly or in another case."""
    if name in keys:
        return name
    return next((key for key in keys if bare(key) == bare(name)), None)


def candidates(role: str, keys: Iterable[str], taken: Collection[str], exports: bool = False) -> list[str]:
    """The keys whose names suggest this role. With `exports`, the providers' names count if no usual one fits."""
    free = [key for key in keys if key not in taken]
    usual = [key for key in free if bare(key) in NAMES[role]]
    if usual or not exports:
        return usual
    return [key for key in free if bare(key) in EXPORT_NAMES.get(role, ())]


class Shape:
    """How one source's rows are read. It learns of optional and unused columns as rows bring them."""

    def __init__(self, kind: Kind, columns: dict[str, str]) -> None:
        self.kind = kind
        self.columns = columns  # role -> the user's column
        self.unused: dict[str, None] = {}  # a set, in order of appearance
        self._settled = set(columns)  # roles that no other column may take over
        self._layouts: dict[tuple[str, ...], dict[str, str]] = {}

    def __str__(self) -> str:
        names = {bare(name) for name in self.columns.values()}
        formats = [title for name, title in _FORMAT_TITLES.items() if name in names]
        title = formats[0] if formats and self.kind in SUPERVISED else self.kind.title
        return f"{title} ({config_line(self.columns)})"

    def layout(self, row: Row) -> dict[str, str]:
        """Role -> key in this row. JSON rows may differ in their keys' case, and in which optional ones they have."""
        keys = tuple(row)
        if keys in self._layouts:
            return self._layouts[keys]

        layout = self._find_layout(keys)
        is_remembered = len(self._layouts) < _MOST_LAYOUTS
        if is_remembered:
            self._layouts[keys] = layout
        for key in keys:
            if key not in layout.values() and (is_remembered or self.would_matter(key)):
                self.unused[key] = None
        return layout

    def _find_layout(self, keys: tuple[str, ...]) -> dict[str, str]:
        layout = {}
        for role, name in self.columns.items():
            key = find_key(name, keys)
            if key is not None:
                layout[role] = key
            elif role in self.kind.required:
                raise RowError(f"`{name}` is missing. Add it, or remove the row")

        for role in self.kind.optional:
            if role in layout or role in self._settled:
                continue
            found = candidates(role, keys, layout.values(), exports=True)
            if found:
                layout[role] = found[0]
                self.columns.setdefault(role, found[0])
        return layout

    def would_matter(self, key: str) -> bool:
        """Whether a column's name suggests that its author meant it to change what is trained."""
        name = bare(key)
        if self.kind.is_prompt:  # every column reaches the reward functions
            return False
        if _STEERING.fullmatch(name):
            return True
        # Data sets often keep a rendered `text`, or the source of their token ids, beside the real thing.
        if self.kind is TOKENS or name == "text":
            return False
        if self.kind is TEXT and name == "label":  # a class, not a rating
            return False
        return name in known_names(None)
