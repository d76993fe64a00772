"""`evaluate`: a tuner's current weights on a set of examples. The user's functions run in this process."""

import json
import tempfile
from dataclasses import replace
from functools import partial
from typing import Any

from loratune.data import Examples, announce
from loratune.data.readers.rows import plural
from loratune.data.row_columns import EXPECTED, RowColumns, answer_text
from loratune.errors import InputError
from loratune.generate.predictions import (
    Prediction,
    check_prompts,
    match_scores,
    predict,
    prediction_lines,
    reply_limit,
)
from loratune.generate.stops import Stops
from loratune.objectives.rewards.scorer import Scorer, TrainerState
from loratune.objectives.rewards.scores import Replies
from loratune.operations.current import Ready
from loratune.operations.scoring import tried_scorer
from loratune.runs.adapter import StoredRun
from loratune.runs.folder import PREDICTIONS_FILE
from loratune.runs.written import WrittenFiles
from loratune.system.hardware import detect_launcher
from loratune.system.terminal import log
from loratune.train.batches import wanted_sequences
from loratune.train.evaluation import reward_evaluation, sampled_groups, scores
from loratune.train.rollouts import token_ids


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
    """The loss or the mean reward, the config's `metrics`, and with `generate` exact match."""
    prepared = weights.prepared
    config = prepared.config
    announce(examples)
    if generate:
        check_prompts(examples, "Exact match")
        if prepared.tokenizer is None:
            raise InputError(f"Exact match needs a tokenizer, and {config.model} has none. Evaluate without it.")
    rewards = tried_scorer("rewards", prepared, examples) if config.rewards else None
    metrics = tried_scorer("metrics", prepared, examples) if config.metrics else None
    limit = reply_limit(config, examples, max_new_tokens) if generate or rewards or metrics else 0

    count = len(examples) // examples.sequences_per_example
    log.info(f"Evaluating {weights.description}, on {plural(count, 'example')}.")
    if rewards:
        results = _reward_scores(weights, examples, rewards, limit, compare)
    else:
        results = weights.score(partial(scores, examples=examples, compare=compare), examples)
    if not (generate or metrics):
        return results

    predictions = _predictions(weights, examples, limit, compare, is_matched=generate)
    lines = prediction_lines(predictions, examples)
    if generate:
        results |= match_scores(predictions)
    if metrics:
        results |= _metric_scores(weights, examples, metrics, predictions, lines)
    launcher = detect_launcher()
    if launcher is None or launcher.rank == 0:
        _save_predictions(weights, lines)
    return results


def _trainer_state(weights: Ready) -> TrainerState:
    """Functions that change as a run goes on score as they did at the step of these weights."""
    total = weights.run.record.total_steps if weights.run else 0
    return TrainerState(weights.step, max(total, weights.step, 1))


def _reward_scores(weights: Ready, examples: Examples, scorer: Scorer, limit: int, compare: bool) -> dict[str, float]:
    prepared = weights.prepared
    stops = Stops.of(prepared.tokenizer)
    task = partial(sampled_groups, stops=stops, examples=examples, max_new_tokens=limit, compare=compare)
    results: dict[str, float] = {}
    for prefix, groups in weights.score(task, examples).items():
        rewards, _ = scorer.score(Replies("rewards", token_ids(groups)), _trainer_state(weights))
        evaluation = reward_evaluation(prepared.config, groups, rewards)
        if "reward" not in evaluation.metrics:
            raise InputError("Every function of `rewards` returned None for every reply. Check the data's columns.")
        results |= {
            prefix + name: value for name, value in {"eval_loss": evaluation.loss, **evaluation.metrics}.items()
        }
    return results


def _with_answers(predictions: list[Prediction], rows: RowColumns) -> list[Prediction]:
    """A prompt is stored with no reply, and its row may have the answer."""
    return [replace(each, expected=answer_text(rows[each.index].columns[EXPECTED])) for each in predictions]


def _predictions(weights: Ready, examples: Examples, limit: int, compare: bool, is_matched: bool) -> list[Prediction]:
    tokenizer = weights.prepared.tokenizer
    wanted = wanted_sequences(examples)
    task = partial(
        predict, tokenizer=tokenizer, examples=examples, indices=wanted, max_new_tokens=limit, compare=compare
    )
    predictions = weights.generate(task)
    if examples.is_prompts:
        predictions = _with_answers(predictions, RowColumns(examples, tokenizer))

    if len(predictions) < len(wanted):
        log.warning(f"{len(wanted) - len(predictions)} examples have no prompt, so nothing is generated for them.")
    cut = sum(each.tuned.is_cut for each in predictions)
    summary = f"Of {len(predictions):,} replies, {cut:,} were cut at the limit of {limit:,} tokens"
    if cut:
        outcome = "count as wrong" if is_matched else "are scored as they are"
        log.warning(f"{summary}, and {outcome}. `max_new_tokens` (--max-new-tokens) raises it.")
    else:
        log.info(f"{summary}.")
    return predictions


def _metric_scores(
    weights: Ready, examples: Examples, scorer: Scorer, predictions: list[Prediction], lines: list[dict[str, Any]]
) -> dict[str, float]:
    """Each metric's mean, and as base_* the base model's. Each row's own scores are added to its line."""
    scored = set(examples.last_of_each_row([each.index for each in predictions]))
    places = [place for place, each in enumerate(predictions) if each.index in scored]
    results: dict[str, float] = {}
    for prefix, side in (("", "tuned"), ("base_", "base")):
        replies = {predictions[place].index: getattr(predictions[place], side) for place in places}
        if None in replies.values():
            continue
        groups = {index: [reply.ids] for index, reply in replies.items()}
        own, _ = scorer.score(Replies("metrics", groups), _trainer_state(weights))
        results |= {prefix + name: mean for name, mean in own.means().items()}
        for row, place in enumerate(places):
            lines[place][f"{prefix}metrics"] = own.of_reply(row)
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
