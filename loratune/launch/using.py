"""What is done with a tuner's current weights: evaluating, replying, and writing them out. Each says which they are."""

import json
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loratune.data import Examples, announce
from loratune.errors import InputError
from loratune.export import hub, merge
from loratune.export.gguf import export_gguf
from loratune.export.peft_model import load_peft_model
from loratune.generate.predictions import match_scores, predict, prediction_lines
from loratune.generate.prompts import Prompts
from loratune.generate.replies import OnText, reply
from loratune.generate.sampling import Sampling
from loratune.launch.current import Ready
from loratune.report.card import model_card
from loratune.runs.adapter import StoredRun
from loratune.runs.folder import PREDICTIONS_FILE
from loratune.runs.written import WrittenFiles
from loratune.system.hardware import detect_launcher
from loratune.system.terminal import log
from loratune.train.batches import wanted_sequences
from loratune.train.evaluation import scores

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedTokenizerBase


def evaluation_set(weights: Ready, dataset: Any, limit: int | None, run: StoredRun | None) -> Examples:
    """At most `limit` examples of `dataset`. With None, the evaluation set of the config, which is `run`'s."""
    prepared = weights.prepared
    config = prepared.config
    if dataset is None:
        limit = config.max_eval_examples
        is_held_out = config.eval_dataset is None and config.eval_fraction and config.dataset is not None
        if run and is_held_out:
            prepared.check_held_out(run.record)
    return prepared.evaluation_examples(dataset, limit)


def evaluate(
    weights: Ready, examples: Examples, generate: bool, compare: bool, max_new_tokens: int | None
) -> dict[str, float]:
    """The loss, and with `generate` exact match."""
    announce(examples)
    limit = _reply_limit(weights, examples, max_new_tokens) if generate else None
    log.info(f"Evaluating {weights.description}, on {len(examples) // examples.sequences_per_example:,} examples.")
    results = weights.score(partial(scores, examples=examples, compare=compare), examples)
    if limit is not None:
        results |= _exact_match(weights, examples, limit, compare)
    return results


def _reply_limit(weights: Ready, examples: Examples, asked: int | None) -> int:
    pairs = filter(None, map(examples.last_reply, range(len(examples))))
    longest = max((len(expected) for _, expected in pairs), default=0)
    if weights.prepared.tokenizer is None or not longest:
        raise InputError("Exact match needs a tokenizer, and examples with a prompt and a reply. Evaluate without it.")
    if asked is None:
        return max(Sampling().max_new_tokens, 2 * longest)
    return Sampling(asked).max_new_tokens


def _exact_match(weights: Ready, examples: Examples, limit: int, compare: bool) -> dict[str, float]:
    wanted = wanted_sequences(examples)
    task = partial(
        predict,
        tokenizer=weights.prepared.tokenizer,
        examples=examples,
        indices=wanted,
        max_new_tokens=limit,
        compare=compare,
    )
    predictions = weights.generate(task)
    results = match_scores(predictions)

    if len(predictions) < len(wanted):
        log.warning(f"{len(wanted) - len(predictions)} examples have no prompt, and are left out of exact match.")
    summary = f"Of {len(predictions):,} replies, {results['cut_replies']:,} were cut at the limit of {limit:,} tokens"
    if results["cut_replies"]:
        log.warning(f"{summary}, and count as wrong. `max_new_tokens` (--max-new-tokens) raises it.")
    else:
        log.info(f"{summary}.")
    launcher = detect_launcher()
    if launcher is None or launcher.rank == 0:
        _save_predictions(weights, prediction_lines(predictions, examples))
    return results


def _save_predictions(weights: Ready, lines: list[dict[str, Any]]) -> None:
    """In the run's folder. For a plain adapter, or if that is read-only, in a temporary file."""
    text = "".join(json.dumps(line) + "\n" for line in lines)
    if weights.run:
        try:
            WrittenFiles(weights.run.folder).write(PREDICTIONS_FILE, text)
        except OSError as error:
            log.warning(f"Cannot write to {weights.run.folder}: {error.strerror}.")
        else:
            log.info(f"The predictions are in {weights.run.folder / PREDICTIONS_FILE}.")
            return
    try:
        with tempfile.NamedTemporaryFile("w", prefix="predictions-", suffix=".jsonl", delete=False) as file:
            file.write(text)
        log.info(f"The predictions are in {file.name}.")
    except OSError as error:
        log.warning(f"The predictions cannot be saved: {error.strerror}. Free some disk space.")


def _tokenizer(weights: Ready) -> "PreTrainedTokenizerBase":
    if weights.prepared.tokenizer is None:
        model = weights.prepared.config.model
        raise InputError(f"{model} has no tokenizer, so it cannot reply in text. Add its files.")
    return weights.prepared.tokenizer


def continues_text(weights: Ready) -> bool:
    """Whether they were trained on plain text, so that a string is a text to go on with."""
    return weights.run is not None and weights.run.record.trained_on_plain_text


def replies(weights: Ready, prompts: Prompts, sampling: Sampling, on_text: OnText | None) -> list[Any]:
    """For each prompt a reply, or with `n` a list of them."""
    if on_text and not prompts.is_single:
        raise InputError("`on_text` streams one reply. Pass one prompt, or leave it out.")
    if on_text and (sampling.n or 1) > 1:
        raise InputError("`on_text` streams one reply. Leave out `n`, or `on_text`.")
    tokenizer = _tokenizer(weights)
    task = partial(
        reply,
        tokenizer=tokenizer,
        prompts=prompts.token_ids(tokenizer, continues_text(weights)),
        sampling=sampling.seeded(),  # here, so that every rank has the same seed
        continues_text=prompts.are_continued(continues_text(weights)),
        on_text=on_text if weights.can_stream else None,
    )
    if not (on_text and weights.has_replied):  # a chat says it once, not between its turns
        log.info(f"Replying with {weights.description}.")
    weights.has_replied = True
    texts = [each.text for each in weights.generate(task)]
    if on_text and not weights.can_stream:
        on_text(texts[0])
    if sampling.n is None:
        return texts
    return [texts[start : start + sampling.n] for start in range(0, len(texts), sampling.n)]


def merge_into(weights: Ready, out_dir: Path) -> Path:
    """Write the base model with the weights added in."""
    with weights.adapter_folder() as folder:
        log.info(f"Merging {weights.description}.")
        weights.prepared.base_files()  # for its warning, and its refusal of an adapter that does not fit
        return merge.merge(weights.prepared.unplaced, folder, out_dir, weights.prepared.tokenizer)


def to_peft(weights: Ready, is_trainable: bool, options: dict[str, Any]) -> "PeftModel":
    """The weights as a new PEFT model, which shares nothing with the tuner."""
    with weights.adapter_folder() as folder:
        log.info(f"Loading {weights.description}, with transformers and PEFT.")
        weights.prepared.base_files()  # for its warning, and its refusal of an adapter that does not fit
        return load_peft_model(weights.prepared.unplaced, folder, is_trainable, options)


def _refuse_rescaled(weights: Ready, verb: str) -> None:
    if weights.is_rescaled:
        raise InputError(
            f"`{verb}` passes an adapter on as it is stored, and these weights are {weights.description}. "
            "Open it without that key, or use `merge`, which keeps the new scale."
        )


def export(weights: Ready, out_dir: Path, base: str | os.PathLike[str] | None) -> Path:
    """Write the weights as a GGUF adapter."""
    _refuse_rescaled(weights, "export")
    prepared = weights.prepared
    with weights.adapter_folder() as folder:
        log.info(f"Exporting {weights.description}.")
        return export_gguf(prepared.unplaced, folder, out_dir, prepared.tokenizer, base, continues_text(weights))


def push(weights: Ready, repo_id: str, private: bool) -> str:
    """A run's result goes as it is, with its card. Other weights get their tokenizer and a card here."""
    _refuse_rescaled(weights, "push_to_hub")
    with weights.adapter_folder() as folder:
        log.info(f"Pushing {weights.description}.")
        if weights.run and weights.run.folder == folder:
            return hub.push(folder, repo_id, private, weights.run.record.files)
        with tempfile.TemporaryDirectory() as temporary:
            staged = Path(temporary)
            if weights.prepared.tokenizer is not None:
                weights.prepared.tokenizer.save_pretrained(staged)
            tokenizer_files = os.listdir(staged)
            for path in folder.glob("adapter_*"):
                shutil.copyfile(path, staged / path.name)
            card = model_card(weights.prepared.config, None, weights.prepared.unplaced.auto_class_name)
            (staged / "README.md").write_text(card, encoding="utf-8")
            return hub.push(staged, repo_id, private, tokenizer_files, source=folder)
