"""A short causal convolution over tokens, with a frozen filter for each channel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from loratune.kernels.choosing.choice import kernel_op


class _Shifted(torch.autograd.Function):
    """A sum of shifted copies. Unlike conv1d it leaves a token's channels side by side, as the products want them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        """`taps` is [width, channels] in fp32. Its row n weighs the token that is n places back."""
        ctx.save_for_backward(taps)
        out = x * taps[0]
        for back in range(1, len(taps)):
            out[:, back:].addcmul_(x[:, :-back], taps[back])
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (taps,) = ctx.saved_tensors
        grad_x = grad * taps[0]
        for back in range(1, len(taps)):
            grad_x[:, :-back].addcmul_(grad[:, back:], taps[back])
        return grad_x.to(grad.dtype), None


@kernel_op
def causal_convolution(
    x: Tensor,  # [sequences, tokens, channels]
    weight: Tensor,  # [channels, width]. The last column weighs the token itself
    bias: Tensor | None,
    silu: bool,
) -> Tensor:
    """Only `x` gets a gradient."""
    out = _Shifted.apply(x, weight.flip(1).T.float().contiguous())
    if bias is not None:
        out = out + bias.to(x.dtype)
    return F.silu(out) if silu else out
