"""The functions that a config can name without a file. Each gives 1 for a reply that passes, and else 0.

`expected` has each row's own answer. Where a row has none, the result is None.
"""

import json
import re
from decimal import Decimal
from typing import Any, NoReturn

from loratune.data.row_columns import answer_text

Completion = str | list[dict[str, Any]]  # a text, or for a conversation the assistant's message in a list

# A minus straight after a digit or a bracket subtracts, and is no sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")


def _text(completion: Completion) -> str:
    return (completion if isinstance(completion, str) else completion[-1]["content"]).strip()


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(re.sub("[,$]", "", numbers[-1])) if numbers else None


def exact_match(completions: list[Completion], expected: list[Any]) -> list[float | None]:
    """The reply is the answer, but for whitespace at its ends."""
    return [
        None if answer is None else float(_text(completion) == answer)
        for completion, answer in zip(completions, map(answer_text, expected), strict=True)
    ]


def last_number(completions: list[Completion], expected: list[Any]) -> list[float | None]:
    """The reply's last number equals the answer's last, so that 1,250.0 matches "#### 1250"."""
    scores: list[float | None] = []
    for completion, answer in zip(completions, expected, strict=True):
        text = answer_text(answer)
        if text is None:
            wanted = None
        elif type(answer) is not bool and isinstance(answer, int | float):  # whose text may have an exponent
            wanted = Decimal(str(answer))
        else:
            wanted = _last_number(text)
        scores.append(None if wanted is None else float(_last_number(_text(completion)) == wanted))
    return scores


def regex(completions: list[Completion], pattern: str) -> list[float]:
    """The pattern is found in the reply. A dot matches a line break too."""
    return [float(re.search(pattern, _text(completion), re.DOTALL) is not None) for completion in completions]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return False
    return True


def valid_json(completions: list[Completion]) -> list[float]:
    """The whole reply is JSON."""
    return [float(_is_json(_text(completion))) for completion in completions]
