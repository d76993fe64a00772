"""Which column means what: settled by the config's `columns`, and otherwise inferred from the names."""

import re
from collections.abc import Mapping

from loratune.config.objectives import OBJECTIVES
from loratune.data.readers.rows import Row
from loratune.data.shapes.columns import (
    COMPLETION,
    NAMES,
    PAIRS,
    PROMPTS,
    RATED,
    SUPERVISED,
    TEXT,
    TOKENS,
    Kind,
    Shape,
    UnclearColumns,
    bare,
    candidates,
    config_line,
    find_key,
)
from loratune.data.shapes.values import is_empty
from loratune.errors import InputError

_TARGET_LIKE = {"category", "label", "labels", "class", "intent", "target", "summary", "sentiment", "translation"}
_METADATA = re.compile(r"(.*_)?(id|idx|index|url|source|meta|metadata|title|date|timestamp|lang|language|notes?|\d+)")
_PREFERENCE = {"chosen", "rejected", "preferred_output", "non_preferred_output"}
_MEDIA = {"image", "images", "image_url", "image_path", "pixel_values", "audio", "video", "videos"}
_NEEDS_PAIRS = "`chosen` and `rejected`, with a `prompt` or as whole conversations"
_NEEDS_RATINGS = "`label` (true or false), with `prompt` and `completion` or with `messages`"


def _filled(row: Row, names: set[str]) -> list[str]:
    """The row's keys that have one of these names, and a value."""
    return [key for key, value in row.items() if bare(key) in names and not is_empty(value)]


def refuse_media(row: Row, where: str) -> None:
    media = _filled(row, _MEDIA)
    if media:
        raise InputError(
            f"{where} holds images or other media (`{media[0]}`), and loratune trains on text only. "
            "Remove that column, or name the ones to train on with `columns`."
        )


def refuse_preferences(row: Row, where: str) -> None:
    """For a row that is about to get supervised training, which would teach its bad reply too."""
    if _filled(row, _PREFERENCE):
        raise InputError(
            f"{where} holds preference pairs ({', '.join(row)}), but is being read for supervised training. "
            "Give every row `chosen` and `rejected`, with `objective: dpo`. Or to train on the preferred replies "
            "alone, name their column, as in columns: {prompt: prompt, completion: chosen}."
        )
    if isinstance(row.get("label"), bool) and len(_filled(row, {"prompt", "completion"})) == 2:
        raise InputError(
            f"{where} holds replies that are rated by `label`, and supervised training would teach the bad ones too. "
            "Add `objective: kto`, or keep only the good rows and remove `label`."
        )


def _given_roles(columns: Mapping[str, str], keys: list[str], where: str) -> dict[str, str]:
    """The config's `columns` as role -> key."""
    given = {}
    for name, column in columns.items():
        role = next((role for role, names in NAMES.items() if bare(name) in names), None)
        if role is None or role in given:
            problem = "a role given twice" if role else "not a role"
            raise InputError(
                f"`columns` has `{name}`, which is {problem}. "
                "Write role: your column, as in columns: {prompt: text, completion: category}. "
                f"The roles are {', '.join(NAMES)}."
            )
        key = find_key(column, keys)
        if key is None:
            raise InputError(
                f"`columns` names `{column}`, but {where} has the columns {', '.join(keys)}. Name one of them."
            )
        given[role] = key
    return given


def _readings(kind: Kind, given: dict[str, str], row: Row, exports: bool) -> list[Shape]:
    """Each way in which the row's columns can fill the roles that this kind requires."""
    options = [given]
    for role in kind.required:
        if role in given:
            continue
        found = candidates(role, row, given.values(), exports)
        if role == "prompt" and not found:
            found = [key for key in row if bare(key) == "input" and key not in given.values()]
        if role == "messages" and exports:  # `contents` may just as well be a document's text
            found = [key for key in found if str(row[key]).lstrip().startswith("[")]
        options = [option | {role: key} for option in options for key in found]
    return [Shape(kind, dict(option)) for option in options]


def _rivals_of_text(text_key: str, keys: list[str]) -> list[Shape]:
    """`text` beside a label is more likely a prompt than a document."""
    others = [key for key in keys if key != text_key and not _METADATA.fullmatch(bare(key))]
    if len(keys) > 2:
        others = [key for key in others if bare(key) in _TARGET_LIKE or bare(key) in NAMES["completion"]]
    return [Shape(COMPLETION, {"prompt": text_key, "completion": key}) for key in others]


def _likeliest(readings: list[Shape], keys: list[str], is_given: bool) -> list[Shape]:
    """Data sets often keep a rendered `text`, or the source of their token ids, beside the real thing."""
    tokens = [shape for shape in readings if shape.kind is TOKENS]
    if tokens:
        return tokens
    chats = [shape for shape in readings if shape.kind is not TEXT]
    if chats:
        return chats
    if readings and not is_given:
        return _rivals_of_text(readings[0].columns["text"], keys) + readings
    return readings


def _guesses(row: Row) -> list[dict[str, str]]:
    """`columns` that might be meant, where no name is known."""
    useful = [key for key in row if not _METADATA.fullmatch(bare(key))] or list(row) or ["YOUR_COLUMN"]
    lists = [key for key in useful if isinstance(row.get(key), list)]
    guesses = []
    if lists:
        guesses.append({"messages": lists[0]})
    if len(useful) > 1:
        guesses.append({"prompt": useful[0], "completion": useful[-1]})
    guesses.append({"text": useful[0]})
    return guesses


def _all_readings(kinds: tuple[Kind, ...], given: dict[str, str], row: Row) -> list[Shape]:
    fitting = [kind for kind in kinds if set(given) <= {*kind.required, *kind.optional}]
    usual = [shape for kind in fitting for shape in _readings(kind, given, row, exports=False)]
    return usual or [shape for kind in fitting for shape in _readings(kind, given, row, exports=True)]


def _preference_readings(objective: str, given: dict[str, str], row: Row, where: str) -> list[Shape]:
    if OBJECTIVES[objective].rows == "rated":
        readings = _all_readings(RATED, given, row)
        needed = _NEEDS_RATINGS
        example = {"prompt": "question", "completion": "answer", "label": "liked"}
    else:
        readings = _all_readings((PAIRS,), given, row)
        needed = _NEEDS_PAIRS
        example = {"prompt": "question", "chosen": "better", "rejected": "worse"}
    if not readings:
        raise InputError(
            f"`objective: {objective}` needs the columns {needed}, but {where} has {', '.join(row)}. "
            f"Change `objective`, or name your columns, as in {config_line(example)}."
        )
    return readings


def _prompt_readings(given: dict[str, str], row: Row, where: str) -> list[Shape]:
    """Any other column is the reward functions', so a column that is called `prompt` has no rival."""
    readings = _all_readings(PROMPTS, given, row)
    if not readings:
        lines = [{"prompt": next(iter(guess.values()))} for guess in _guesses(row)]
        raise UnclearColumns(
            f"`objective: grpo` needs a column of prompts, but {where} has {', '.join(row)}. "
            f"Name yours, as in {config_line(lines[0])}.",
            lines,
        )
    chats = [shape for shape in readings if shape.kind.is_chat]
    named = [shape for shape in chats if bare(shape.columns.get("prompt", "")) == "prompt"]
    return named or chats or readings


def _auto_readings(given: dict[str, str], row: Row, where: str) -> list[Shape]:
    """Rows with both sides are pairs, unless `columns` picks something else out of them."""
    pairs = _all_readings((PAIRS,), given, row)
    if pairs and not given and _filled(row, _PREFERENCE):
        return pairs
    supervised = _all_readings(SUPERVISED, given, row)
    if pairs and not supervised:
        return pairs
    return _supervised_readings(given, row, where)


def _supervised_readings(given: dict[str, str], row: Row, where: str) -> list[Shape]:
    if not given:
        refuse_preferences(row, where)
    if "label" in given:
        raise InputError("`columns` names a `label`, which only KTO uses. Add `objective: kto`, or remove it.")
    if not any(set(given) <= {*kind.required, *kind.optional} for kind in SUPERVISED):
        raise InputError(
            f"`columns` mixes shapes ({', '.join(given)}). Name messages, prompt and completion, text, or input_ids; "
            "or for a preference objective, both chosen and rejected."
        )
    return _all_readings(SUPERVISED, given, row)


def infer_shape(row: Row, columns: Mapping[str, str] | None, where: str, objective: str = "auto") -> Shape:
    """The one shape that fits this row. If there are more or none, the error has `columns` lines to paste."""
    keys = list(row)
    given = _given_roles(columns or {}, keys, where)
    if not given:
        refuse_media(row, where)
    if objective == "auto":
        readings = _auto_readings(given, row, where)
    elif OBJECTIVES[objective].rows == "supervised":
        readings = _supervised_readings(given, row, where)
    elif OBJECTIVES[objective].rows == "prompts":
        readings = _prompt_readings(given, row, where)
    else:
        readings = _preference_readings(objective, given, row, where)

    likeliest = _likeliest(readings, keys, is_given=bool(given))
    if len(likeliest) == 1:
        return likeliest[0]

    proposals = [shape.columns for shape in likeliest[:6]] or _guesses(row)
    lines = "\n".join(f"  {config_line(proposal)}" for proposal in proposals)
    raise UnclearColumns(
        f"Cannot tell what to train from the columns of {where}: {', '.join(keys[:30]) or 'it has none'}. "
        f"Add a line like one of these to the config:\n{lines}",
        proposals,
    )
