"""Whether two implementations of an op gave the same answer, up to rounding."""

import math

import torch
from torch import Tensor

Outputs = Tensor | tuple[Tensor, ...]

# Relative error, in norm.
TOLERANCE = {
    torch.float32: 1e-4,
    torch.float16: 2**-9,  # two units in the last place
    torch.bfloat16: 2**-6,
    torch.int8: 1e-2,  # a code may flip at a tie
    torch.float8_e4m3fn: 1e-2,
    torch.int32: 0,  # indices
    torch.int64: 0,
}
_PIECE = 2**20  # compared at a time, so that a check in the middle of a step adds little to its memory


def as_tuple(outputs: Outputs) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`."""
    error = size = 0.0
    for ours, theirs in zip(actual.flatten().split(_PIECE), expected.flatten().split(_PIECE), strict=True):
        theirs = theirs.double()
        error += (ours.to(theirs.device).double() - theirs).square().sum().item()
        size += theirs.square().sum().item()
    # Below the smallest normal number, rounding errors are no longer relative.
    smallest = torch.finfo(actual.dtype).smallest_normal if actual.is_floating_point() else 1
    return math.sqrt(error / max(size, smallest**2 * max(1, actual.numel())))


def disagreement(actual: Outputs, expected: Outputs) -> str | None:
    """What is wrong with `actual`, or None."""
    for ours, theirs in zip(as_tuple(actual), as_tuple(expected), strict=True):
        if ours.shape != theirs.shape:
            return f"shape {tuple(ours.shape)} instead of {tuple(theirs.shape)}"
        error = relative_error(ours, theirs)
        if not error <= TOLERANCE[ours.dtype]:  # NaN too
            return f"relative error {error:.1e}"
    return None


def first_line(error: BaseException) -> str:
    """An error in a few words, for a warning."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:200]
