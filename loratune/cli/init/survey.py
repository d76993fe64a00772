"""A look at the data before training: its columns, the objective that they call for, and its lengths."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from loratune.config import Config
from loratune.data import load_tokenizer, prepare
from loratune.data.readers.rows import Row
from loratune.data.readers.sources import find_sources
from loratune.data.shapes.columns import PAIRS, PROMPTS, RATED, Shape, UnclearColumns, bare, known_names
from loratune.data.shapes.inference import infer_shape
from loratune.errors import InputError
from loratune.weights.source import read_model_config

_OPENING_ROWS = 100
_SAMPLE = 5000  # rows that are tokenized
_USUAL_LENGTH = 2048
_SHORTEST_PROPOSAL = 256
_LONGEST_PROPOSAL = 2**17


@dataclass(frozen=True)
class Columns:
    """The first data set's column for each role."""

    roles: dict[str, str]
    objective: str
    is_guess: bool  # training would not take them without being told
    is_only_source: bool


@dataclass(frozen=True)
class Lengths:
    """Of examples, in tokens."""

    tokens: np.ndarray  # [examples]
    is_sample: bool
    limit: int  # of the model

    def proposal(self) -> int:
        """A power of two that holds every example, or all but the longest hundredth where those are very long."""
        needed = int(self.tokens.max())
        if needed > _USUAL_LENGTH:  # memory is planned for the longest example
            needed = max(_USUAL_LENGTH, int(np.quantile(self.tokens, 0.99)))
        # Rows outside a sample may be longer, and with no padding spare length costs nothing.
        needed = max(needed, _USUAL_LENGTH if self.is_sample else _SHORTEST_PROPOSAL)
        return min(1 << (needed - 1).bit_length(), self.limit)

    def describe(self, max_length: int) -> str:
        scope = f"a sample of {len(self.tokens):,}" if self.is_sample else f"the {len(self.tokens):,}"
        longest = int(self.tokens.max())
        text = f"of {scope} examples, the median has {int(np.median(self.tokens)):,} tokens and the longest {longest:,}"
        if longest == self.limit:
            text += " or more"
        cut = int((self.tokens > max_length).sum())
        return f"{text}; {cut:,} will be cut short" if cut else text


def _is_rated(row: Row) -> bool:
    """A `label` of 0 or 1 may be a class, so only true and false count."""
    values = {bare(name): str(value).lower() for name, value in row.items()}
    return "kto_tag" in values or values.get("label") in ("true", "false")


def _shape(row: Row, config: Config, where: str) -> Shape:
    if config.objective == "auto" and not config.columns and _is_rated(row):
        with suppress(InputError):  # there is no reply that the label could rate
            return infer_shape(row, None, where, "kto")
    try:
        return infer_shape(row, config.columns, where, config.objective)
    except UnclearColumns as unclear:
        may_have_replies = any("completion" in proposal for proposal in unclear.proposals)
        if config.objective == "auto" and not may_have_replies:
            with suppress(InputError):  # no column has a prompt's name either
                return infer_shape(row, config.columns, where, "grpo")
        raise


def find_columns(config: Config) -> Columns:
    """Raises InputError if the data cannot be read, or does not fit the config's objective."""
    sources = find_sources(config.dataset, known_names(config.columns), evaluation=False)
    source = sources[0]
    rows = [row for _, row in islice(source.read(source), _OPENING_ROWS) if isinstance(row, dict)]
    if not rows:
        raise InputError(f"{source.name} has no rows that can be read. `loratune preview` says why.")
    try:
        shape = _shape(rows[0], config, source.name)
    except UnclearColumns as unclear:
        return Columns(unclear.proposals[0], config.objective, is_guess=True, is_only_source=len(sources) == 1)
    shape.layout(rows[0])  # which adds the optional columns
    objective = {PAIRS: "dpo", **dict.fromkeys(RATED, "kto"), **dict.fromkeys(PROMPTS, "grpo")}.get(shape.kind, "sft")
    return Columns(dict(shape.columns), objective, is_guess=False, is_only_source=len(sources) == 1)


def measure_lengths(config: Config) -> Lengths:
    """Tokenizes a sample, uncut unless the config has a `max_length`. Raises InputError as training would."""
    text_config = read_model_config(config)[0].get_text_config(decoder=True)
    positions = getattr(text_config, "max_position_embeddings", None) or 0
    limit = min(positions, _LONGEST_PROPOSAL) if positions > 0 else _LONGEST_PROPOSAL
    tokenizer = load_tokenizer(config)
    vocab_size = max(text_config.vocab_size, 0 if tokenizer is None else len(tokenizer))
    sampled = config.replace(max_examples=_SAMPLE, eval_dataset=None, eval_fraction=0)
    examples, _ = prepare(sampled, tokenizer, vocab_size=vocab_size, max_length=config.max_length or limit)
    tokens = examples.lengths.reshape(-1, examples.sequences_per_example).max(axis=1)  # of a pair, its longer side
    return Lengths(tokens, is_sample=examples.counts["read"] > _SAMPLE, limit=limit)
