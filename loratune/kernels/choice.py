"""The one place that picks an op's implementation."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def op(reference: Callable[P, R]) -> Callable[P, R]:
    """Mark a pure torch function, outside autograd, that device code may stand in for."""

    @wraps(reference)
    def chosen(*args: P.args, **kwargs: P.kwargs) -> R:
        return reference(*args, **kwargs)

    return chosen
