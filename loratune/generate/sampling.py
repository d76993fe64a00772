"""How the next token is picked."""

import hashlib
import itertools
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from loratune.errors import InputError

_unseeded_calls = itertools.count()


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if min(self.max_new_tokens, self.repetition_penalty) <= 0 or min(self.temperature, self.top_k) < 0:
            raise InputError("max_new_tokens and repetition_penalty must be above 0; temperature and top_k at least 0.")
        if not 0 < self.top_p <= 1:
            raise InputError("top_p must be above 0 and at most 1.")

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Sampling":
        """From `generate`'s keyword arguments."""
        known = [field.name for field in fields(cls)]
        unknown = set(options) - set(known)
        if unknown:
            raise InputError(f"generate has no option {min(unknown)}. It has {', '.join(known)}.")
        return cls(**options)

    def seeded(self) -> "Sampling":
        """With no seed, each call gets a new one. They follow from torch's seed, and leave its random state alone."""
        if self.seed is not None:
            return self
        digest = hashlib.sha256(f"{torch.initial_seed()} {next(_unseeded_calls)}".encode()).digest()
        return replace(self, seed=int.from_bytes(digest[:7]))

    def options(self) -> dict[str, float]:
        """As transformers' generate takes them."""
        options: dict[str, float] = {"do_sample": self.temperature > 0, "repetition_penalty": self.repetition_penalty}
        if self.temperature:
            options |= {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        return options
