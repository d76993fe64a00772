"""Rotary position embedding, in the form that pairs channel i with channel i + half."""

from typing import Any

import torch
from torch import Tensor

from loratune.kernels.choosing.choice import op


def rope_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


@op
def turn(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """Rotate forward (sign 1), or apply that map's transpose (sign -1).

    `x` is [batch, heads, tokens, width]. `cos` and `sin` are [batch or 1, 1, tokens, width].
    """
    half = x.shape[-1] // 2
    first_sin, second_sin = sin.chunk(2, -1)[::sign]
    if torch.compiler.is_compiling():  # compiled, the updates in place below are slower than plain torch
        first, second = x.chunk(2, -1)
        first_cos, second_cos = cos.chunk(2, -1)
        new_first = first * first_cos - sign * second * first_sin
        new_second = second * second_cos + sign * first * second_sin
        return torch.empty_like(x).copy_(torch.cat([new_first, new_second], -1))
    out = x * cos
    out[..., :half].addcmul_(x[..., half:], first_sin, value=-sign)
    out[..., half:].addcmul_(x[..., :half], second_sin, value=sign)
    return out.to(x.dtype)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return turn(grad, cos, sin, -1), None, None


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _Rope.apply(x, cos, sin) if torch.is_grad_enabled() else turn(x, cos, sin, 1)
