"""From a row to the prompt that the model is to reply to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from loratune.data.readers.rows import Row, RowError
from loratune.data.shapes.chat import Chat, listed_messages, prompt_chat
from loratune.data.shapes.messages import Message
from loratune.data.shapes.values import as_text, is_empty, structured


class GivenPrompt(NamedTuple):
    prompt: str | list[Any] | None  # None if no column is the prompt
    reply: object = None  # with which a conversation ends, and which is no part of the prompt


def _conversation(row: Row, column: str) -> Chat:
    chat = Chat()
    chat.extend(structured(row[column], column, list), column, train=False)
    return chat


def _before_final_reply(messages: list[Message]) -> list[Message]:
    ends_in_reply = bool(messages) and messages[-1]["role"] == "assistant"
    return messages[:-1] if ends_in_reply else messages


def given_prompt(row: Row, columns: Mapping[str, str]) -> GivenPrompt:
    """In the form in which the row has it: a text, or messages. `columns` maps roles to the row's keys."""
    if "prompt" in columns or "text" in columns:
        column = columns.get("prompt") or columns["text"]
        value = row[column]
        if is_empty(value) or isinstance(value, dict):
            return GivenPrompt(None)
        return GivenPrompt(listed_messages(value) or as_text(value, column))
    if "messages" not in columns or is_empty(row[columns["messages"]]):
        return GivenPrompt(None)
    messages = _conversation(row, columns["messages"]).messages
    prompt = _before_final_reply(messages)
    return GivenPrompt(prompt, messages[-1]["content"] if len(prompt) < len(messages) else None)


def to_prompt(row: Row, columns: Mapping[str, str]) -> Chat | str:
    """A chat to reply to, or from the role `text` a text to continue."""
    if "text" in columns:
        return as_text(row[columns["text"]], columns["text"])
    chat = prompt_chat({role: row[column] for role, column in columns.items()}, columns)
    if "messages" in columns:
        conversation = _conversation(row, columns["messages"])
        chat.messages += _before_final_reply(conversation.messages)
        chat.warnings += conversation.warnings
    if not chat.messages:
        raise RowError("the prompt has no messages. Add one, or remove the row")
    return chat
