"""`loratune preview`: exactly what is trained, for people or as JSON lines."""

import json
import math
import sys
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from loratune.data import Examples, StoredSequence, announce
from loratune.data.readers.rows import brief
from loratune.data.row_columns import PromptAndColumns, RowColumns
from loratune.data.store import IGNORED
from loratune.system.terminal import printable

_EXAMPLES = 3
_SPAN = 1200  # characters shown of one run of trained or untrained tokens
_BINS = 8
_BAR = 40  # characters


def _marked(example: StoredSequence, tokenizer: Any, brackets: bool) -> Text:
    trained = example.labels != IGNORED
    trained[0] = False  # nothing comes before it to predict it from
    text = Text()
    ids = example.input_ids.tolist()
    for is_trained, positions in groupby(range(len(ids)), key=trained.__getitem__):
        span = [ids[position] for position in positions]
        if tokenizer is None:
            shown = "".join(f"{token} " for token in span)
        else:
            shown = tokenizer.decode(span, clean_up_tokenization_spaces=False)
        if len(shown) > _SPAN:
            shown = f"{shown[: _SPAN // 2]} [... {len(shown) - _SPAN:,} characters ...] {shown[-_SPAN // 2 :]}"
        shown = printable(shown)
        if is_trained:
            text.append(f"[[{shown}]]" if brackets else shown, "bold green")
        else:
            text.append(shown, "dim")
    return text


def _histogram(lengths: np.ndarray) -> str:
    low = int(lengths.min())
    high = int(lengths.max())
    width = math.ceil((high - low + 1) / _BINS)
    counts = np.bincount((lengths - low) // width)
    lines = [f"Lengths in tokens: shortest {low:,}, median {int(np.median(lengths)):,}, longest {high:,}"]
    for index, count in enumerate(counts):
        start = low + index * width
        bar = "#" * math.ceil(_BAR * count / counts.max())
        lines.append(f"{start:>7,} to {min(start + width - 1, high):<7,} {bar:<{_BAR}} {count:,}")
    return "\n".join(lines)


def _sides(train: Examples, example: int) -> dict[str, int]:
    """An example's sequences, by what each is: chosen and rejected, a rating, or nothing special."""
    if train.sequences_per_example == 2:
        return {"chosen": 2 * example, "rejected": 2 * example + 1}
    if train.desirable is None:
        return {"": example}
    return {"desirable" if train.desirable[example] else "undesirable": example}


def _for_rewards(row: PromptAndColumns) -> str:
    form = "texts" if isinstance(row.prompt, str) else "lists of messages"
    columns = {name: value for name, value in row.columns.items() if name != "prompt" and value is not None}
    listed = "".join(f"\n  {name}: {brief(value)}" for name, value in columns.items())
    return printable(
        f"The reward functions get `prompts` and `completions` as {form}{', and:' if listed else '.'}{listed}"
    )


def _as_json(train: Examples, example: int) -> str:
    def tokens(index: int) -> dict[str, object]:
        input_ids, labels = train[index]
        return {"input_ids": input_ids.tolist(), "labels": labels.tolist()}

    if train.sequences_per_example == 2:
        return json.dumps({side: tokens(index) for side, index in _sides(train, example).items()})
    if train.desirable is None:
        return json.dumps(tokens(example))
    return json.dumps(tokens(example) | {"label": bool(train.desirable[example])})


def show_preview(
    train: Examples, evaluation: Examples | None, tokenizer: Any, limit: int | None, as_json: bool
) -> None:
    """Examples go to standard output. The counts go where `train` prints them, to standard error."""
    examples = range(len(train) // train.sequences_per_example)
    if as_json:
        for example in examples[:limit]:
            print(_as_json(train, example))
    else:
        console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        brackets = console.no_color or console.color_system is None
        if train.is_prompts:
            console.print("These are the prompts. What is trained are the replies that the model samples for them.\n")
        else:
            console.print(f"Trained tokens are {'in [[double brackets]]' if brackets else 'green'}.\n")
        rows = RowColumns(train, tokenizer) if train.is_prompts else None
        for example in examples[: _EXAMPLES if limit is None else limit]:
            for side, index in _sides(train, example).items():
                title = ", ".join(filter(None, (printable(train.origin(index)), side)))
                sizes = f"{train.lengths[index]:,} tokens"
                if not train.is_prompts:
                    sizes += f", {train.target_counts[index]:,} trained"
                console.print(f"--- {title}: {sizes}", style="bold")
                console.print(_marked(train[index], tokenizer, brackets), end="\n\n")
                if rows:
                    console.print(_for_rewards(rows[index]), end="\n\n")
        console.print(_histogram(train.lengths), end="\n\n")
    sys.stdout.flush()
    announce(train, evaluation)
