"""The one place that picks an op's implementation: a checked device kernel, else compiled torch, else torch."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from loratune.kernels.compiled import call_compiled

P = ParamSpec("P")
R = TypeVar("R")

# Both are process-wide, because CUDA's backward runs in threads of its own.
kernels: dict[tuple[str, torch.device], Callable[..., Any]] = {}  # filled by the first-use check
_compiling = False


def torch_only() -> bool:
    return os.environ.get("LORATUNE_KERNELS") == "torch"


@contextmanager
def compiling(enabled: bool) -> Iterator[None]:
    """Send element-wise ops through torch.compile, which costs seconds for each op on its first call."""
    global _compiling
    before, _compiling = _compiling, enabled and not torch_only()
    try:
        yield
    finally:
        _compiling = before


def _choosing(reference: Callable[P, R], elementwise: bool) -> Callable[P, R]:
    @wraps(reference)
    def chosen(*args: P.args, **kwargs: P.kwargs) -> R:
        first = args[0]
        if type(first) is Tensor:  # a subclass, such as a fake tensor, has no memory that a kernel could read
            if kernel := kernels.get((reference.__name__, first.device)):
                return kernel(*args, **kwargs)
            if elementwise and _compiling and not kwargs:
                return call_compiled(reference, args)
        return reference(*args, **kwargs)

    return chosen


def op(reference: Callable[P, R]) -> Callable[P, R]:
    """Mark a pure element-wise torch function, called outside autograd. It may overwrite its first argument only."""
    return _choosing(reference, elementwise=True)


def kernel_op(reference: Callable[P, R]) -> Callable[P, R]:
    """Mark a torch function that a device kernel may stand in for, and that compiling would not speed up."""
    return _choosing(reference, elementwise=False)
