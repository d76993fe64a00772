"""How good the weights are on a set of examples, each counted once: the loss or the reward, and `metrics`."""

import math
from dataclasses import dataclass

import numpy as np

from loratune.config import Config, resolve_objective
from loratune.config.functions import names_of
from loratune.data import Examples
from loratune.errors import InputError
from loratune.generate.predictions import predict, reply_limit
from loratune.generate.stops import Stops
from loratune.objectives import make_objective
from loratune.objectives.rewards.scores import Replies, Score, Scores
from loratune.placement.placed import PlacedModel
from loratune.runs.metrics import CUT_SHARE, NO_SIGNAL_SHARE
from loratune.train.batches import LossSums, loss_and_metrics, micro_batches, wanted_sequences
from loratune.train.feed import Feed
from loratune.train.rollouts import Groups, reward_metrics, sample_groups, shared_out, token_ids

_SAMPLING_STEP = 0  # every evaluation draws the same random numbers, so that two differ only by their weights
_OF_REWARDS = ("reward", "reward_std", "completion_length", CUT_SHARE, NO_SIGNAL_SHARE)


@dataclass(frozen=True)
class Evaluation:
    loss: float
    metrics: dict[str, float]  # the objective's own, and the config's


def evaluate(feed: Feed) -> Evaluation:
    """The objective over all of the feed's data, as if it were one step."""
    model = feed.model
    size = model.network.spec.config.batch_size  # what the plan has room for
    totals = np.zeros(1 + len(feed.objective.metric_names))
    normalizer = 0.0
    for start in range(0, feed.count, size):
        step = feed.step(range(start, min(start + size, feed.count)))
        batches = micro_batches(model, step)
        with model.network.adapters_cast():
            results = model.placement.logprobs(batches)
        sums = LossSums(model, feed.objective)
        for logprobs, batch in zip(results, batches, strict=True):
            sums.add(logprobs, batch)
        totals += sums.over_all_ranks().tolist()
        normalizer += feed.objective.normalizer(step)
    return Evaluation(*loss_and_metrics(feed.objective, totals.tolist(), normalizer))


def reward_evaluation(config: Config, groups: Groups, rewards: Scores) -> Evaluation:
    """GRPO's loss only carries a gradient, and its value says nothing. What it lowers is minus the mean reward."""
    metrics = reward_metrics(config, groups, rewards)
    return Evaluation(0 - metrics.get("reward", math.nan), metrics)


def sampled_groups(
    model: PlacedModel, stops: Stops, examples: Examples, max_new_tokens: int, compare: bool = False
) -> dict[str, Groups]:
    """Replies to every prompt, under "". With `compare`, the base model's too, under "base_"."""
    config = model.network.spec.config.replace(max_new_tokens=max_new_tokens)
    indices = range(len(examples))
    groups = {"": sample_groups(model, config, stops, examples, indices, _SAMPLING_STEP)}
    if compare:
        with model.network.without_adapters():
            groups["base_"] = sample_groups(model, config, stops, examples, indices, _SAMPLING_STEP)
    return groups


def check_metric_names(config: Config) -> None:
    """Refuse a function of `metrics` whose mean would stand in place of another figure."""
    objectives = ["dpo", "sft"] if config.objective == "auto" else [config.objective]
    taken = {"loss", "eval_loss", "perplexity", "cut_replies", *(_OF_REWARDS if config.rewards else ())}
    for objective in objectives:
        taken.update(make_objective(config.replace(objective=objective)).metric_names)
    for name in names_of(config.metrics or ()):
        if name in taken:
            raise InputError(f"`metrics` has a function called `{name}`, as a figure of loratune's is. Rename it.")


def _greedy_replies(feed: Feed) -> dict[int, list[list[int]]]:
    """One for each row."""
    data = feed.data
    limit = reply_limit(feed.model.network.spec.config, data)

    def replies(indices: list[int]) -> dict[int, list[list[int]]]:
        predictions = predict(feed.model, feed.tokenizer, data, indices, limit, compare=False)
        return {each.index: [each.tuned.ids] for each in predictions}

    return shared_out(feed.model, data.last_of_each_row(wanted_sequences(data)), replies)


def evaluate_in_training(feed: Feed, score: Score, step: int) -> Evaluation:
    """All that a run's evaluation reports, after this many steps."""
    config = feed.model.network.spec.config
    if feed.data.is_prompts:
        groups = sampled_groups(feed.model, Stops.of(feed.tokenizer), feed.data, config.max_new_tokens)[""]
        result = reward_evaluation(config, groups, score(Replies("rewards", token_ids(groups), step)))
    else:
        result = evaluate(feed)
    if not config.metrics:
        return result
    generated = score(Replies("metrics", _greedy_replies(feed), step))
    return Evaluation(result.loss, result.metrics | generated.means())


def _scores(feed: Feed) -> dict[str, float]:
    result = evaluate(feed)
    token_loss = result.loss
    if "logprob_chosen" in result.metrics:  # a preference loss says nothing of single tokens
        token_loss = -result.metrics["logprob_chosen"] / feed.data.target_counts[wanted_sequences(feed.data)].mean()
    perplexity = math.exp(min(token_loss, 700))  # beyond that a float overflows
    return {"eval_loss": result.loss, "perplexity": perplexity, **result.metrics}


def scores(model: PlacedModel, examples: Examples, compare: bool) -> dict[str, float]:
    """What `evaluate` reports. With `compare`, the base model's too, as base_*."""
    config = resolve_objective(model.network.spec.config, rows_are_pairs=examples.sequences_per_example == 2)
    feed = Feed(model, make_objective(config), examples)
    results = _scores(feed)
    if compare:
        with model.network.without_adapters():
            results |= {f"base_{name}": value for name, value in _scores(feed).items()}
    return results
