"""What the user is told about a data set: how it was read, what the template does, and the counts."""

from collections.abc import Sequence
from itertools import islice

from loratune.config import Config
from loratune.data.readers.rows import Source, plural
from loratune.data.shapes.columns import Shape
from loratune.data.split import Split
from loratune.data.store import Examples
from loratune.data.tokenizing.encoder import Encoder
from loratune.data.tokenizing.template_source import DEFAULT_TEMPLATE, reads_variable
from loratune.data.tokenizing.tokenizer import token_id
from loratune.system.terminal import log

Notes = dict[str, bool]  # text -> whether it is a warning

_MOST_COLUMNS = 30


def _shape_notes(shape: Shape | None) -> Notes:
    if shape is None:
        return {"has no rows": True}
    notes = {f"read as {shape}": False}
    incidental = ", ".join(islice((key for key in shape.unused if not shape.would_matter(key)), _MOST_COLUMNS))
    if incidental:
        use = "columns for the reward functions" if shape.kind.is_prompt else "unused columns"
        notes[f"{use}: {incidental}"] = False
    for key in islice(filter(shape.would_matter, shape.unused), _MOST_COLUMNS):
        remedy = "Give it a role with `columns`, work it into the rows, or remove it"
        notes[f"the column `{key}` is not used, though its name suggests that it should count. {remedy}"] = True
    return notes


def source_notes(sources: list[Source], shapes: Sequence[Shape | None]) -> Notes:
    """How each source was read. Sources with the same note share a line."""
    names_by_note: dict[tuple[str, bool], list[str]] = {}
    for source, shape in zip(sources, shapes, strict=True):
        for note in (_shape_notes(shape) | source.notes).items():
            names_by_note.setdefault(note, []).append(source.name)

    notes = {}
    for (text, is_warning), names in names_by_note.items():
        others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        notes[f"{names[0]}{others}: {text}"] = is_warning
    return notes


def template_notes(encoder: Encoder, config: Config) -> Notes:
    """What is worth knowing about the template that chats are rendered with."""
    template = encoder.template
    notes = {}
    if template.source.endswith(DEFAULT_TEMPLATE):
        turns = f"'### User:' and '### Assistant:' lines, each reply ending in {template.ending.token}"
        notes[f"The model has no chat template, so the default is used, and saved with the adapter: {turns}"] = False
    if "strftime_now" in template.source:
        notes["The chat template writes the date; these examples keep the date on which they were prepared"] = False
    for name in config.chat_template_kwargs or ():
        if not reads_variable(template.source, name):
            notes[f"`chat_template_kwargs` has `{name}`, which the chat template does not read. Check its name"] = True

    if config.chat_template:
        markers = [marker for marker in template.markers() if marker not in config.new_tokens]
        missing = [marker for marker in markers if token_id(encoder.tokenizer, marker) is None]
        if missing:
            problem = "The tokenizer lacks markers of the chat template, so they are trained as plain text"
            notes[f"{problem}. To make them tokens, add new_tokens: {[*config.new_tokens, *missing]}"] = True
    return notes


def preference_notes(training: Split, config: Config) -> Notes:
    """Which objective `auto` took, or how a set's ratings are divided."""
    if training.sequences_per_example == 2 and config.objective == "auto":
        return {"The rows are pairs, so the objective is dpo. Set `objective` to choose another": False}
    if not training.is_rated:
        return {}
    desirable = int(training.index["desirable"].sum())
    undesirable = training.example_count - desirable
    counts = f"{desirable:,} desirable and {undesirable:,} undesirable"
    if desirable and undesirable:
        return {f"The replies are {counts}": False}
    return {f"The replies are of one class only ({counts}), and KTO learns from both. Check the labels": True}


def _count_line(examples: Examples, has_evaluation: bool) -> str:
    counts = examples.counts
    is_training = examples.path.name == "train"
    faults = [f"{counts[name]:,} {name}" for name in ("truncated", "dropped", "duplicated")]
    if is_training and has_evaluation:
        faults.append(f"{counts['shared_with_eval']:,} shared with the evaluation set")
    noun = "pair" if examples.sequences_per_example == 2 else "example"
    size = f"{plural(counts['examples'], noun)} of {counts['tokens']:,} tokens, {counts['target_tokens']:,} trained"
    if examples.is_prompts:
        size = f"{plural(counts['examples'], 'prompt')} of {counts['tokens']:,} tokens"
    return (
        f"{'Training' if is_training else 'Evaluation'} data: {plural(counts['read'], 'row')} read, "
        f"{', '.join(faults)}; {size}"
    )


def announce(train: Examples, evaluation: Examples | None = None) -> None:
    """Log each set's counts, notes and warnings. What both sets have is said once."""
    said: set[str] = set()
    for examples in (train, evaluation):
        if examples is None:
            continue
        log.info(_count_line(examples, has_evaluation=evaluation is not None))
        for note in examples.notes:
            if note not in said:
                log.info(f"  {note}.")
        for warning in examples.warnings:
            if warning not in said:
                log.warning(f"{warning}.")
        said.update(examples.notes, examples.warnings)
