"""RMSNorm. It saves its input and one number a token."""

from typing import Any

import torch
from torch import Tensor

from loratune.kernels.choosing.choice import op


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * (weight.float() + offset)).to(x.dtype)


def _gain(weight: Tensor, offset: float) -> Tensor:
    return weight.float() + offset if offset else weight.float()


@op
def norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    """The normed rows, [rows, width], and one over each row's root mean square, [rows, 1]."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    inverse = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * inverse).mul_(_gain(weight, offset)).to(x.dtype), inverse


@op
def norm_backward(grad: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, offset: float = 0.0) -> Tensor:
    scaled = grad * _gain(weight, offset)
    along = (scaled * x).mean(-1, keepdim=True).mul_(inverse.square())
    return scaled.addcmul_(x, along, value=-1).mul_(inverse).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        out, inverse = norm_forward(x, weight, eps, offset)
        ctx.save_for_backward(x, weight, inverse)
        ctx.offset = offset
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight, inverse = ctx.saved_tensors
        is_trained = ctx.needs_input_grad[1]
        grad_weight = (x * inverse).mul_(grad).sum(0).to(weight.dtype) if is_trained else None
        return norm_backward(grad, x, weight, inverse, ctx.offset), grad_weight, None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Over the last dimension. The gain is `weight + offset`: Gemma stores it less one."""
    rows = x.reshape(-1, x.shape[-1])
    if not torch.is_grad_enabled():  # in decoding, autograd's bookkeeping costs as much as the op
        return norm_forward(rows, weight, eps, offset)[0].view(x.shape)
    return _RMSNorm.apply(rows, weight, eps, offset).view(x.shape)
