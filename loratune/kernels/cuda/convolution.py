"""The short convolution in one launch each way, by the `causal-conv1d` package."""

from causal_conv1d import causal_conv1d_fn
from torch import Tensor

from loratune.kernels.hybrid import convolution


def causal_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    channels, width = weight.shape
    if channels % 8 or not 2 <= width <= 4:  # it has no kernel for these
        return convolution.causal_convolution.__wrapped__(x, weight, bias, silu)  # type: ignore[attr-defined]
    return causal_conv1d_fn(x.contiguous().mT, weight, bias, activation="silu" if silu else None).mT
