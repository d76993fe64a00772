"""The options of `generate`."""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import torch

from loratune.errors import InputError
from loratune.system.terminal import log

_unseeded_calls = itertools.count()

_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_new_tokens": (Integral, lambda value: value > 0, "a whole number above 0"),
    "temperature": (Real, lambda value: 0 <= value < math.inf, "a number, and at least 0"),
    "top_p": (Real, lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": (Integral, lambda value: value >= 0, "a whole number, and at least 0"),
    "repetition_penalty": (Real, lambda value: 0 < value < math.inf, "a number above 0"),
    "seed": (Integral, lambda value: True, "a whole number"),
    "n": (Integral, lambda value: value > 0, "a whole number above 0"),
}


def _hashed(*numbers: int | None) -> int:
    digest = hashlib.sha256(" ".join(map(str, numbers)).encode()).digest()
    return int.from_bytes(digest[:7])


def _stop_strings(given: object) -> tuple[str, ...]:
    strings = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) and each for each in strings):
        raise InputError(f"`stop` is {given!r:.80}. Pass a string or a list of strings, none of them empty.")
    return tuple(strings)


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()  # a reply ends before the first of these
    n: int | None = None  # replies to each prompt. With None, one that is not put in a list

    def __post_init__(self) -> None:
        for name, (kind, is_allowed, rule) in _RULES.items():
            value = getattr(self, name)
            is_left_out = value is None and name in ("seed", "n")
            if not is_left_out and not (isinstance(value, kind) and is_allowed(value)):
                raise InputError(f"{name} is {value!r:.80}. It must be {rule}.")

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Sampling":
        """From `generate`'s keyword arguments."""
        known = [field.name for field in fields(cls)]
        unknown = set(options) - set(known)
        if unknown:
            raise InputError(f"generate has no option {min(unknown)}. It has {', '.join(known)}.")
        sampling = replace(cls(**options), stop=_stop_strings(options.get("stop")))
        if (sampling.n or 1) > 1 and not sampling.temperature:
            log.warning(f"At temperature 0 a prompt's {sampling.n} replies are all the same. Set a temperature.")
        return sampling

    def seeded(self) -> "Sampling":
        """With no seed, each call gets a new one. They follow from torch's seed, and leave its random state alone."""
        if self.seed is not None:
            return self
        return replace(self, seed=_hashed(torch.initial_seed(), next(_unseeded_calls)))

    def seeds(self, prompts: int) -> list[list[int]]:
        """For each prompt, a seed for each of its replies. More prompts or replies leave the earlier ones alone."""
        seed = self.seeded().seed
        return [[_hashed(seed, prompt, reply) for reply in range(self.n or 1)] for prompt in range(prompts)]
