"""What the model's process sends to be scored, and what comes back. Both may travel between processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from loratune.config.functions import FunctionKey


@dataclass(frozen=True)
class Replies:
    key: FunctionKey  # whose functions score them
    groups: dict[int, list[list[int]]]  # by the index of a sequence in the data, the token ids of its replies
    step: int = 0  # how many steps the weights have taken
    is_evaluation: bool = True


@dataclass(frozen=True)
class Scores:
    names: list[str]
    values: np.ndarray  # [replies, functions], NaN where a function returned None
    logged: dict[str, float] = field(default_factory=dict)  # the means of what the functions gave `log_metric`

    def totals(self, weights: Sequence[float] | None) -> np.ndarray:
        """Each reply's weighted sum: [replies]. NaN where every function returned None."""
        sums = np.nansum(self.values * np.asarray(weights or 1.0), axis=1)
        return np.where(np.isnan(self.values).all(axis=1), np.nan, sums)

    def of_reply(self, place: int) -> dict[str, float | None]:
        """As the functions returned them."""
        values = self.values[place].tolist()
        return {name: None if np.isnan(value) else value for name, value in zip(self.names, values, strict=True)}

    def means(self) -> dict[str, float]:
        """Each function's, over the replies that it scored. One that scored none is left out."""
        scored = {name: own[~np.isnan(own)] for name, own in zip(self.names, self.values.T, strict=True)}
        return {name: float(own.mean()) for name, own in scored.items() if len(own)}


Score = Callable[[Replies], Scores]
