"""RMSNorm with a frozen weight. It saves its input and one number a token."""

from typing import Any

import torch
from torch import Tensor

from loratune.kernels.choice import op


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * (weight.float() + offset)).to(x.dtype)


@op
def norm_forward(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    inverse = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * inverse).mul_(gain).to(x.dtype), inverse


@op
def norm_backward(grad: Tensor, x: Tensor, gain: Tensor, inverse: Tensor) -> Tensor:
    scaled = grad * gain
    along = (scaled * x).mean(-1, keepdim=True).mul_(inverse.square())
    return scaled.addcmul_(x, along, value=-1).mul_(inverse).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        out, inverse = norm_forward(x, gain, eps)
        ctx.save_for_backward(x, gain, inverse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return norm_backward(grad, *ctx.saved_tensors), None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    gain = weight.float() + offset if offset else weight.float()
    return _RMSNorm.apply(x.reshape(-1, x.shape[-1]), gain, eps).view(x.shape)
