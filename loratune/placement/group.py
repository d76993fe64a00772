"""The processes of a run. A group of one needs no torch.distributed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from loratune.errors import LoratuneError

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    control: Any = None  # a gloo group, so that flags and objects never wait on a GPU

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, *values: int) -> list[int]:
        """Each value's largest over the ranks."""
        tensor = torch.tensor(values)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control)
        return tensor.tolist()

    def gathered(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def from_first(self, action: Callable[[], T]) -> T:
        """Rank 0 acts, and every rank gets its result or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except LoratuneError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, self.control)
        if isinstance(outcome[0], LoratuneError):
            raise outcome[0]
        return outcome[0]
