"""Axolotl's data set entries."""

from loratune.config.importing.draft import Draft, NoEquivalent, Value, as_list, as_mapping, is_on
from loratune.config.importing.sources import (
    PROMPT_FORMAT,
    Entry,
    check_message_fields,
    check_role_names,
    locate,
    set_data,
)

# A data set's `type`, less any `:style`, and its columns by our roles.
_TYPES = {
    "alpaca": {"prompt": "instruction", "input": "input", "completion": "output"},
    "gpteacher": {"prompt": "instruction", "input": "input", "completion": "response"},
    "oasst": {"prompt": "INSTRUCTION", "completion": "RESPONSE"},
    "chat_template": {"messages": "messages"},
    "sharegpt": {"messages": "conversations"},
    "completion": {"text": "text"},
    "": {},  # token ids
}
_SIDES = {"chosen": "chosen", "rejected": "rejected"}
_RATING = {"completion": "completion", "label": "label"}
# For preferences, most types are a prompt format and then one of these layouts, as in `chatml.intel`.
_PROMPT_FORMATS = ("chatml", "llama3")
_PAIR_LAYOUTS = {
    "default": {},  # any of the usual names
    "argilla_chat": _SIDES,
    "icr": {"prompt": "input", **_SIDES},
    "intel": {"prompt": "question", **_SIDES},
    "prompt_pairs": {"prompt": "prompt", **_SIDES},
    "ultra": {"prompt": "prompt", **_SIDES},
}
_RATED_LAYOUTS = {
    "argilla": {"prompt": "instruction", **_RATING},
    "argilla_chat": {"messages": "completion", "label": "label"},
    "intel": {"prompt": "question", **_RATING},
    "prompt_pairs": {"prompt": "prompt", **_RATING},
    "ultra": {"prompt": "prompt", **_RATING},
}
_TEMPLATED_PAIRS = {
    "chat_template.default": {"messages": "messages", **_SIDES},
    "chat_template.argilla": _SIDES,
    "chat_template.argilla_chat": _SIDES,
}
_COLUMN_KEYS = {
    "field": "text",
    "field_messages": "messages",
    "field_tools": "tools",
    "field_system": "system",
    "field_instruction": "prompt",
    "field_input": "input",
    "field_output": "completion",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
}
_PLACE_KEYS = ("path", "name", "split", "data_files", "ds_type", "trust_remote_code")
_MESSAGE_KEYS = ("message_property_mappings", "message_field_role", "message_field_content", "roles")
_FORMAT_KEYS = ("type", "format", "no_input_format", "chat_template", "conversation", "template_thinking_key")
_NEUTRAL_ENTRY_VALUES: dict[str, list[Value]] = {
    "roles_to_train": [["assistant"], ["gpt"], ["assistant", "gpt"], ["gpt", "assistant"]],
    "train_on_eos": ["turn"],
    "train_on_eot": ["turn"],
    "field_thinking": ["reasoning_content", "thinking", "reasoning"],
}


def _check_messages(entry: dict[str, Value]) -> None:
    fields = as_mapping("message_property_mappings", entry.get("message_property_mappings", {}))
    role_field = fields.get("role", entry.get("message_field_role", "role"))
    content_field = fields.get("content", entry.get("message_field_content", "content"))
    check_message_fields(role_field, content_field)
    for role, names in as_mapping("roles", entry.get("roles", {})).items():
        check_role_names(role, names)


def _types(objective: str) -> dict[str, dict[str, str]]:
    if objective in ("sft", "grpo"):
        return _TYPES
    layouts = _RATED_LAYOUTS if objective == "kto" else _PAIR_LAYOUTS
    formatted = {f"{form}.{layout}": columns for form in _PROMPT_FORMATS for layout, columns in layouts.items()}
    return formatted if objective == "kto" else _TEMPLATED_PAIRS | formatted


def _entry(draft: Draft, key: str, value: Value) -> Entry:
    entry = as_mapping(key, value)
    kind = entry.get("type", "")
    if draft.objective == "grpo" and kind:
        raise NoEquivalent("an entry's `type` is code that rewrites its rows. Save the rewritten rows, and remove it.")
    if isinstance(kind, dict):  # a format of the user's own, with its columns inside
        entry |= as_mapping("type", kind)
        kind = "alpaca" if draft.objective == "sft" else "user_defined"
    kind = str(kind).partition(":")[0]
    types = _types(draft.objective)
    if kind not in types:
        raise NoEquivalent(f"loratune has no data of type {kind}. It converts {', '.join(filter(None, types))}.")

    for name, item in entry.items():
        is_read = name in (*_COLUMN_KEYS, *_PLACE_KEYS, *_MESSAGE_KEYS, *_FORMAT_KEYS)
        is_neutral = item in _NEUTRAL_ENTRY_VALUES[name] if name in _NEUTRAL_ENTRY_VALUES else not is_on(item)
        if not is_read and not is_neutral:
            raise NoEquivalent(f"an entry has `{name}`, which loratune has nothing like. Remove it to train without.")
    _check_messages(entry)

    columns = types[kind] | {role: str(entry[name]) for name, role in _COLUMN_KEYS.items() if name in entry}
    if "prompt" in columns or kind.startswith(_PROMPT_FORMATS):
        draft.differences[key] = f"Axolotl's own instruction format is not used: {PROMPT_FORMAT}"
    elif entry.get("chat_template", "tokenizer_default") != "tokenizer_default":
        draft.differences[key] = f"an entry's own template is not used: {PROMPT_FORMAT}"
    return Entry(locate(entry), columns)


def datasets(draft: Draft, key: str, value: Value) -> None:
    training = [_entry(draft, key, entry) for entry in as_list(value)]
    evaluation = [_entry(draft, "test_datasets", entry) for entry in as_list(draft.given.get("test_datasets"))]
    set_data(draft, key, training, evaluation)
