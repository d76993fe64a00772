"""The processes of a run. A group of one needs no torch.distributed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from loratune.errors import LoratuneError

T = TypeVar("T")


def _outcome_of(action: Callable[[], T]) -> T | LoratuneError:
    """An error travels as a result does, or the other ranks would wait for this one."""
    try:
        return action()
    except LoratuneError as error:
        return error


def _result_of(outcome: T | LoratuneError) -> T:
    if isinstance(outcome, LoratuneError):
        raise outcome
    return outcome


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

    def from_each(self, action: Callable[[], T]) -> list[T]:
        """Every rank acts, and gets all the results in rank order, or the error of the first rank that had one."""
        if self.size == 1:
            return [action()]
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, _outcome_of(action), self.control)
        return [_result_of(outcome) for outcome in outcomes]

    def from_first(self, action: Callable[[], T]) -> T:
        """Rank 0 acts, and every rank gets its result or its error."""
        if self.size == 1:
            return action()
        outcomes: list[Any] = [_outcome_of(action) if self.rank == 0 else None]
        dist.broadcast_object_list(outcomes, 0, self.control)
        return _result_of(outcomes[0])
