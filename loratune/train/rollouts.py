"""Steps whose examples the model writes itself: a group of sampled replies to each prompt, with their rewards."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from loratune.config import Config
from loratune.data import Examples, StoredSequence
from loratune.data.store import IGNORED
from loratune.generate.completions import Completion, complete
from loratune.generate.sampling import Sampling
from loratune.generate.stops import Stops
from loratune.objectives import Objective, Step
from loratune.objectives.grpo import has_signal
from loratune.objectives.protocol import REWARD
from loratune.objectives.rewards.scores import Replies, Score, Scores
from loratune.placement.placed import PlacedModel
from loratune.runs.metrics import CUT_SHARE, NO_SIGNAL_SHARE
from loratune.train.feed import Feed

T = TypeVar("T")
Groups = dict[int, list[Completion]]  # by the index of the prompt


def shared_out(model: PlacedModel, indices: Sequence[int], work: Callable[[list[int]], dict[int, T]]) -> dict[int, T]:
    """Each rank does its share of the work, and gets all of the results, in order. Ranks that share weights cannot."""
    group = model.group
    if model.plan.shards_weights:
        return work(list(indices))
    shares = group.from_each(lambda: work(list(indices[group.rank :: group.size])))
    results = {index: result for share in shares for index, result in share.items()}
    return {index: results[index] for index in indices if index in results}


def _seed(run_seed: int, step: int, prompt: int, sample: int) -> int:
    (state,) = np.random.SeedSequence([run_seed, step, prompt, sample]).generate_state(1, np.uint64)
    return int(state) >> 1


def sample_groups(
    model: PlacedModel, config: Config, stops: Stops, data: Examples, indices: Sequence[int], step: int
) -> Groups:
    """A reply depends on the weights, the run's seed, the step, the prompt's index and its own place in the group."""
    sampling = Sampling(config.max_new_tokens, config.temperature)

    def sample(own: list[int]) -> Groups:
        prompts = [data[index].input_ids.tolist() for index in own]
        seeds = [[_seed(config.seed, step, index, place) for place in range(config.num_generations)] for index in own]
        return dict(zip(own, complete(model, prompts, seeds, sampling, stops), strict=True)) if own else {}

    return shared_out(model, indices, sample)


def token_ids(groups: Groups) -> dict[int, list[list[int]]]:
    return {index: [completion.ids for completion in group] for index, group in groups.items()}


def reward_metrics(config: Config, groups: Groups, scores: Scores) -> dict[str, float]:
    """A mean over no replies is left out."""
    completions = [completion for group in groups.values() for completion in group]
    rewards = scores.totals(config.reward_weights)
    scored = rewards[~np.isnan(rewards)]
    metrics = {}
    if len(scored):
        metrics["reward"] = scored.mean()
        metrics["reward_std"] = scored.std(ddof=1) if len(scored) > 1 else 0
    metrics |= {f"rewards/{name}": mean for name, mean in scores.means().items()}
    metrics |= {f"logged/{name}": mean for name, mean in scores.logged.items()}
    metrics["completion_length"] = np.mean([len(completion.ids) for completion in completions])
    metrics[CUT_SHARE] = np.mean([completion.is_cut for completion in completions])
    metrics[NO_SIGNAL_SHARE] = np.mean([not has_signal(own) for own in rewards.reshape(len(groups), -1)])
    return {name: float(value) for name, value in metrics.items()}


def _sequence(prompt: np.ndarray, completion: Completion) -> StoredSequence:
    reply = np.array(completion.ids, dtype=np.int64)
    return StoredSequence(np.concatenate([prompt, reply]), np.concatenate([np.full_like(prompt, IGNORED), reply]))


class RolloutFeed(Feed):
    """Serves a data set of prompts."""

    length_keys = "`max_new_tokens` or `num_generations`"

    def __init__(self, model: PlacedModel, objective: Objective, data: Examples, score: Score) -> None:
        super().__init__(model, objective, data)
        self._config = model.network.spec.config
        self._score = score
        self._stops = Stops.of(self.tokenizer)
        # A step may be taken again, with less memory or a lower loss scale. It is not sampled and scored again.
        self._latest: dict[int, Step] = {}

    def step(self, examples: Sequence[int], number: int = 0) -> Step:
        if number not in self._latest:
            self._latest = {number: self._sampled(examples, number)}
        return self.objective.prepare(self._latest[number], self)

    def lengths(self, examples: Sequence[int]) -> np.ndarray:
        return self._config.num_generations * (super().lengths(examples) + self._config.max_new_tokens)

    def _sampled(self, examples: Sequence[int], number: int) -> Step:
        config = self._config
        groups = sample_groups(self.model, config, self._stops, self.data, examples, number)
        scores = self._score(Replies("rewards", token_ids(groups), step=number - 1, is_evaluation=False))
        sequences = []
        for index, group in groups.items():
            prompt = self.data[index].input_ids
            sequences.append([_sequence(prompt, completion) for completion in group])
        return Step(
            sequences,
            extras={REWARD: scores.totals(config.reward_weights)},
            metrics=reward_metrics(config, groups, scores),
            temperature=config.temperature,
        )


def make_feed(model: PlacedModel, objective: Objective, data: Examples, score: Score) -> Feed:
    return RolloutFeed(model, objective, data, score) if data.is_prompts else Feed(model, objective, data)
