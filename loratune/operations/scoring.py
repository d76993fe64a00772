"""A run's `rewards` and `metrics` in the user's process: trying them, answering the loop, and keeping a few replies."""

import hashlib
import json
import math
from itertools import groupby
from pathlib import Path

from loratune.config.functions import FUNCTION_KEYS, FunctionKey
from loratune.data import Examples
from loratune.data.readers.rows import brief
from loratune.data.steps import Steps
from loratune.errors import InputError
from loratune.generate.predictions import check_prompts
from loratune.objectives import make_objective
from loratune.objectives.rewards.scorer import ScoredReply, Scorer, TrainerState
from loratune.objectives.rewards.scores import Replies, Scores
from loratune.operations.preparation import Preparation
from loratune.runs.folder import writing
from loratune.runs.history import GROUPS_FILE, RewardedGroup, RewardedReply, groups_as_json, read_groups
from loratune.runs.record import read_record
from loratune.runs.written import WrittenFiles
from loratune.system.terminal import log
from loratune.train.batches import example_count
from loratune.train.evaluation import check_metric_names

_SHOWN_GROUPS = 2  # of a step
_METRIC_TRIAL_REPLIES = 2  # with one, a function that returns a single score would pass


def tried_scorer(key: FunctionKey, prepared: Preparation, examples: Examples, like: Scorer | None = None) -> Scorer:
    """Its functions have passed on the first row. They are those of `like`, if that is given."""
    config = prepared.config
    if key == "metrics":
        check_metric_names(config)
        check_prompts(examples, "`metrics`")
        if examples.is_plain_text and not examples.is_prompts:
            raise InputError("`metrics` score replies to prompts, and these examples are plain text. Remove the key.")
    scorer = Scorer(key, config, prepared.tokenizer, examples, like.functions if like else None)
    if like is None:
        scorer.warn_of_hidden_columns()
    scorer.try_out(0, config.num_generations if key == "rewards" else _METRIC_TRIAL_REPLIES)
    return scorer


class RunScoring:
    """Making one runs the files that the config names."""

    def __init__(self, prepared: Preparation, examples: Examples, evaluation: Examples | None) -> None:
        self._prepared = prepared
        self._config = config = prepared.config
        self._examples = examples
        self._folder = Path(config.output_dir)
        self._steps = Steps(config, example_count(examples, make_objective(config)))
        if config.metrics and evaluation is None:
            raise InputError("`metrics` needs data to evaluate on. Add `eval_dataset` or `eval_fraction`.")

        self._training = tried_scorer("rewards", prepared, examples) if config.rewards else None
        self._evaluation = {
            key: tried_scorer(key, prepared, evaluation, self._training if key == "rewards" else None)
            for key in FUNCTION_KEYS
            if evaluation is not None and getattr(config, key)
        }

    def contents(self) -> dict[str, str | None]:
        """What the run's record notes of the reward functions' code."""
        if self._training is None:
            return {}
        digests = [function.digest for function in self._training.functions]
        return {"rewards": hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:16]}

    def warn_of_changed_code(self) -> None:
        """It is no refusal, since a function that stopped a run is mended in order to go on."""
        stored = read_record(self._folder)
        if stored and stored.contents.get("rewards") != self.contents().get("rewards"):
            log.warning(
                f"The code of `rewards` has changed since the steps in {self._folder} were taken, and those steps "
                "stay. To train from the start with the new code, name another `output_dir`."
            )

    def score(self, replies: Replies) -> Scores:
        state = TrainerState(replies.step, self._steps.total, replies.step / self._steps.per_epoch)
        if replies.is_evaluation:
            return self._evaluation[replies.key].score(replies, state)[0]
        assert self._training is not None
        scores, scored = self._training.score(replies, state)
        self._keep_for_report(replies.step + 1, scored, scores)
        return scores

    def _keep_for_report(self, step: int, scored: list[ScoredReply], scores: Scores) -> None:
        """A few groups of the first step, and of the latest. Those whose rewards differ say the most."""
        wanted = _SHOWN_GROUPS if self._config.sample_replies == "auto" else self._config.sample_replies
        if not wanted:
            return
        groups = self._groups(step, scored, scores)
        groups.sort(key=lambda group: len({reply.reward for reply in group.replies}) == 1)
        first = [group for group in read_groups(self._folder) if group.step == 1 and step > 1]
        with writing(self._folder):
            WrittenFiles(self._folder).write(GROUPS_FILE, groups_as_json(first + groups[:wanted]))

    def _groups(self, step: int, scored: list[ScoredReply], scores: Scores) -> list[RewardedGroup]:
        rewards = scores.totals(self._config.reward_weights)
        tokenizer = self._prepared.tokenizer
        assert tokenizer is not None
        groups = []
        for index, places in groupby(range(len(scored)), key=lambda place: scored[place].index):
            replies = []
            for place in places:
                reward = None if math.isnan(rewards[place]) else float(rewards[place])
                extras = {name: brief(value) for name, value in scored[place].extras.items()}
                replies.append(RewardedReply(scored[place].text, reward, scores.of_reply(place), extras))
            prompt = tokenizer.decode(self._examples[index].input_ids.tolist())
            groups.append(RewardedGroup(step, self._examples.origin(index), prompt, replies))
        return groups
