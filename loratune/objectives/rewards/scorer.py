"""Scores replies with a config's `rewards` or `metrics`, which get the arguments that TRL would pass them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from loratune.config import Config
from loratune.config.functions import FunctionKey
from loratune.data import Examples
from loratune.data.row_columns import RowColumns
from loratune.errors import InputError, ScoringError
from loratune.objectives.rewards.calling import Fault, scores_of, start
from loratune.objectives.rewards.loading import Function, load_functions
from loratune.objectives.rewards.scores import Replies, Scores
from loratune.system import terminal

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TRIAL_REPLY = "This is a trial reply, number 1."
_MOST_ROWS_NAMED = 8
_OWN_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_NOUNS = {"rewards": "reward", "metrics": "metric"}


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class that functions read, to change a reward as a run goes on."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class ScoredReply:
    index: int  # of its sequence in the data
    text: str
    ids: list[int]
    extras: dict[str, Any] = field(default_factory=dict)  # what the functions gave `log_extra`


@dataclass
class _Log:
    """Takes what the functions of one call report beside their scores. By default it goes nowhere."""

    replies: list[ScoredReply] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        for reply, value in zip(self.replies, values, strict=False):
            reply.extras[str(column)] = value


class Scorer:
    """For the examples of one data set. `functions` are loaded here, unless another set's scorer has them."""

    def __init__(
        self,
        key: FunctionKey,
        config: Config,
        tokenizer: "PreTrainedTokenizerBase | None",
        examples: Examples,
        functions: list[Function] | None = None,
    ) -> None:
        if tokenizer is None:
            raise InputError(f"`{key}` score replies as text, and {config.model} has no tokenizer. Add its files.")
        self._key = key
        self._rows_in_a_call = config.batch_size
        self._tokenizer = tokenizer
        self._examples = examples
        self._rows = RowColumns(examples, tokenizer)
        self.functions = functions or load_functions(key, getattr(config, key), self._rows.names)
        self._warned_of: set[str] = set()

    def warn_of_hidden_columns(self) -> None:
        for name in self._rows.names:
            is_the_prompt = name == "prompts" == self._examples.roles(0).get("prompt")
            if name in _OWN_ARGUMENTS and not is_the_prompt:
                terminal.log.warning(
                    f"`{self._key}` do not get the data's column `{name}`, since they are passed another argument "
                    "of that name. Rename the column if they need it."
                )

    def try_out(self, index: int, count: int) -> None:
        """On one row, with `count` made-up replies, so that a broken function is found before any weight is read."""
        ids = self._tokenizer.encode(_TRIAL_REPLY, add_special_tokens=False)
        trial = [ScoredReply(index, _TRIAL_REPLY, ids)] * count
        try:
            self._scores(trial, TrainerState(max_steps=1), _Log())
        except ScoringError as error:
            names = ", ".join(["prompts", "completions", "completion_ids", *self._rows.names])
            raise InputError(
                f"{error} That was a trial, with the reply {_TRIAL_REPLY!r}. A function is passed {names} by name, "
                "each as a list, and returns a list with a number or None for each completion."
            ) from error.__cause__

    def score(self, replies: Replies, state: TrainerState) -> tuple[Scores, list[ScoredReply]]:
        """Each function is called for a step's worth of rows at a time. Raises ScoringError."""
        text = self._rows.reply_text
        groups = [[ScoredReply(index, text(ids), ids) for ids in own] for index, own in replies.groups.items()]
        logged: dict[str, list[float]] = {}
        values = []
        for first in range(0, len(groups), self._rows_in_a_call):
            batch = [reply for group in groups[first : first + self._rows_in_a_call] for reply in group]
            values.append(self._scores(batch, state, _Log(batch, logged)))
        means = {name: fmean(own) for name, own in logged.items() if np.isfinite(own).all()}
        scores = Scores([function.name for function in self.functions], np.concatenate(values), means)
        if replies.is_evaluation:  # a step may well have no row that a function applies to
            self._warn_of_no_scores(scores)
        return scores, [reply for group in groups for reply in group]

    def _warn_of_no_scores(self, scores: Scores) -> None:
        for name in sorted(set(scores.names) - set(scores.means()) - self._warned_of):
            self._warned_of.add(name)
            terminal.log.warning(
                f"The {_NOUNS[self._key]} function `{name}` returned None for every reply of an evaluation, so it has "
                "no mean and cannot pick the best adapter. Check the columns that it reads."
            )

    def _arguments(self, batch: list[ScoredReply], state: TrainerState, log: _Log) -> dict[str, Any]:
        """Copies, so that a function which changes its arguments changes nothing for the others."""
        rows = copy.deepcopy({index: self._rows[index] for index in {reply.index for reply in batch}})
        prompts = [rows[reply.index].prompt for reply in batch]
        completions = [
            reply.text if isinstance(prompt, str) else [{"role": "assistant", "content": reply.text}]
            for prompt, reply in zip(prompts, batch, strict=True)
        ]
        columns = {name: [rows[reply.index].columns.get(name) for reply in batch] for name in self._rows.names}
        return columns | {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [list(reply.ids) for reply in batch],
            "trainer_state": state,
            "log_metric": log.log_metric,
            "log_extra": log.log_extra,
        }

    def _scores(self, batch: list[ScoredReply], state: TrainerState, log: _Log) -> np.ndarray:
        started = [start(function.call, self._arguments(batch, state, log)) for function in self.functions]
        columns = []
        for function, call in zip(self.functions, started, strict=True):
            try:
                columns.append(scores_of(call, len(batch)))
            except Fault as fault:
                blamed = self._blamed(function, batch, state) if fault.reply is None else [batch[fault.reply].index]
                rows = "; ".join(map(self._examples.origin, blamed[:_MOST_ROWS_NAMED]))
                where = f"On {rows}" if len(blamed) == 1 else f"On {len(blamed):,} rows together ({rows})"
                message = f"{where}, the {_NOUNS[self._key]} function `{function.name}` {fault}."
                raise ScoringError(message) from fault.__cause__
        return np.array(columns, dtype=np.float64).T

    def _blamed(self, function: Function, batch: list[ScoredReply], state: TrainerState) -> list[int]:
        """The first row on whose replies alone the function fails too. If there is none, all of them."""
        groups: dict[int, list[ScoredReply]] = {}
        for reply in batch:
            groups.setdefault(reply.index, []).append(reply)
        for index, group in groups.items() if len(groups) > 1 else ():
            try:
                scores_of(start(function.call, self._arguments(group, state, _Log())), len(group))
            except Fault:
                return [index]
        return list(groups)
