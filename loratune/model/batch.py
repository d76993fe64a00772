"""A micro-batch of packed examples, and how the modules deep in a model learn which one is running."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

IGNORED = -100


class BatchTensors(NamedTuple):
    input_ids: Tensor
    position_ids: Tensor
    boundaries: Tensor  # 0, then where each example ends
    positions: Tensor  # the tokens whose next token is trained
    targets: Tensor


@dataclass(frozen=True)
class Batch:
    host: BatchTensors
    lengths: list[int]
    weight: float = 1.0  # multiplies the summed loss
    dropout_seed: tuple[int, ...] | None = None  # masks depend on this alone, so recomputing draws the same ones
    _copies: dict[torch.device, BatchTensors] = field(default_factory=dict, repr=False)

    def on(self, device: torch.device) -> BatchTensors:
        if device not in self._copies:
            self._copies[device] = BatchTensors(*(to_device(tensor, device) for tensor in self.host))
        return self._copies[device]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device's queue, which takes pinned memory."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def pack(examples: Sequence[Any], weight: float = 1.0, dropout_seed: tuple[int, ...] | None = None) -> Batch:
    """Examples have `input_ids` and unshifted `labels`. With none, a batch of no weight keeps a rank in step."""
    rows = [(example.input_ids, example.labels) for example in examples] or [(np.zeros(2, dtype=np.int64),) * 2]
    lengths = [len(ids) for ids, _ in rows]
    following = np.concatenate([np.append(labels[1:], IGNORED) for _, labels in rows])
    positions = np.flatnonzero(following != IGNORED)
    tensors = BatchTensors(
        input_ids=torch.from_numpy(np.concatenate([ids for ids, _ in rows]))[None],
        position_ids=torch.from_numpy(np.concatenate([np.arange(length) for length in lengths]))[None],
        boundaries=torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)),
        positions=torch.from_numpy(positions),
        targets=torch.from_numpy(following[positions]),
    )
    return Batch(tensors, lengths, weight if examples else 0.0, dropout_seed)


_running: ContextVar[Batch | None] = ContextVar("running_batch", default=None)


def running_batch() -> Batch | None:
    """None while generating."""
    return _running.get()


@contextmanager
def running(batch: Batch | None) -> Iterator[None]:
    token = _running.set(batch)
    try:
        yield
    finally:
        _running.reset(token)


def recomputed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, keeping only its inputs: backward calls it again, under the same batch."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    batch = running_batch()

    def again(*args: Any) -> Any:
        with running(batch):
            return function(*args, **kwargs)

    return checkpoint(again, *args, use_reentrant=False, preserve_rng_state=False)
