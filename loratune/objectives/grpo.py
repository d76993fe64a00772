"""Group Relative Policy Optimization (Shao et al., 2024, arXiv 2402.03300), with the defaults of TRL's GRPOTrainer.

    advantage = (reward - its group's mean) / (its group's standard deviation + 1e-4)
    ratio = p(token) / p(token) as it was sampled
    kl = exp(d) - d - 1,  where d = log p_reference(token) - log p(token)
    loss = ratio * (beta * kl - advantage), as a mean over all of the step's sampled tokens

A step's replies are used once, so the ratio is 1, and only its gradient counts. Nothing is ever clipped.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from loratune.config import Config
from loratune.model.batch import Batch, target_count
from loratune.objectives.protocol import REFERENCE, REWARD, Loss, Model, Objective, Step

_ADVANTAGE = "advantage"
_EPSILON = 1e-4


def has_signal(rewards: np.ndarray) -> bool:
    """Whether a group's rewards differ. NaN stands for a reply that no function scored."""
    return len(np.unique(rewards[~np.isnan(rewards)])) > 1


def _advantages(rewards: np.ndarray) -> np.ndarray:
    """Of one group. A reply with no reward has none, and is left out of the mean and the deviation."""
    if not has_signal(rewards):
        return np.zeros(len(rewards))
    return np.nan_to_num((rewards - np.nanmean(rewards)) / (np.nanstd(rewards, ddof=1) + _EPSILON))


class GRPO(Objective):
    """An example is a group: one prompt with each of its sampled replies. Their rewards are among the extras."""

    def __init__(self, config: Config) -> None:
        self._beta = config.beta
        self.metric_names = ("kl",) if config.beta else ()

    def prepare(self, step: Step, model: Model) -> Step:
        rewards = np.reshape(step.extras[REWARD], (len(step.examples), -1))  # [groups, replies]
        groups = []
        left_out = []
        advantages = []  # for each sequence that stays, [target tokens]
        for group, own in zip(step.examples, rewards, strict=True):
            if not has_signal(own) and not self._beta:
                left_out += group
                continue
            groups.append(group)
            for sequence, advantage in zip(group, _advantages(own), strict=True):
                advantages.append(np.full(target_count(sequence), advantage))

        step = replace(step, examples=groups, left_out=left_out, extras={})
        extras = {_ADVANTAGE: advantages}
        if self._beta:
            extras[REFERENCE] = model.logprobs(step, reference=True)
        return replace(step, extras=dict(extras))

    def normalizer(self, step: Step) -> float:
        return sum(target_count(sequence) for sequence in (*step.sequences, *step.left_out))

    def loss(self, logprobs: Tensor, batch: Batch) -> Loss:
        ratios = torch.exp(logprobs - logprobs.detach())
        advantages = batch.extra(_ADVANTAGE, logprobs)
        if not self._beta:
            return Loss(-(ratios * advantages).sum())
        differences = batch.extra(REFERENCE, logprobs) - logprobs
        kl = torch.expm1(differences) - differences
        return Loss((ratios * (self._beta * kl - advantages)).sum(), {"kl": kl.detach().sum()})
