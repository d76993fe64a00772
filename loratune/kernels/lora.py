"""Frozen base plus LoRA as one autograd function, for one projection or several that share an input."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from loratune.kernels.gate import gate_backward, gate_forward
from loratune.kernels.matrix import Matrix
from loratune.kernels.support import product_dtype

Factors = tuple[Tensor, Tensor]  # LoRA's A (r x in) and B (out x r)


class Frozen(Protocol):
    """Backward asks for the matrix again instead of saving it, so a placement may move it in between."""

    @property
    def matrix(self) -> Matrix: ...

    @property
    def bias(self) -> Tensor | None: ...


def project_reference(x: Tensor, weight: Tensor, bias: Tensor | None, factors: Factors | None, scale: float) -> Tensor:
    out = torch.nn.functional.linear(x, weight, bias)
    return out if factors is None else out + scale * (x @ factors[0].T) @ factors[1].T


def low_rank_product(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """x @ A.T @ B.T on its own, for the variants of LoRA that `project` does not cover."""
    dtype = product_dtype(x)
    return x.to(dtype) @ a.to(dtype).T @ b.to(dtype).T


def _stacked(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        bases: Sequence[Frozen],
        adapted: list[int],
        scale: float,
        activation: str,
        x: Tensor,
        up: Tensor | None,
        *factors: Tensor,
    ) -> tuple[Tensor, ...]:
        dtype = product_dtype(x)
        inputs = (x if up is None else gate_forward(x, up, activation)).to(dtype)
        low, low_ranks = None, {}
        if factors:
            low = (inputs @ _stacked(factors[::2]).to(dtype).T).mul_(scale)
            pairs = zip(low.chunk(len(adapted), 1), (b.to(dtype).T for b in factors[1::2]), strict=True)
            low_ranks = dict(zip(adapted, pairs, strict=True))
        prepared = bases[0].matrix.prepare(inputs)
        outputs = [base.matrix.product(prepared, base.bias, low_ranks.get(i)) for i, base in enumerate(bases)]
        ctx.setup = bases, adapted, scale, activation
        ctx.save_for_backward(x if factors or up is not None else None, up, low, *factors)
        return tuple(out.to(x.dtype) for out in outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        bases, adapted, scale, activation = ctx.setup
        x, up, low, *factors = ctx.saved_tensors
        dtype = product_dtype(given[0])
        grads = [grad.to(dtype).contiguous() for grad in given]

        factor_grads: list[Tensor] = []
        if factors:
            pairs = zip(adapted, factors[1::2], strict=True)
            grad_low = _stacked([grads[i] @ b.to(dtype) for i, b in pairs], 1).mul_(scale)
            grad_a = grad_low.T @ (x if up is None else gate_forward(x, up, activation)).to(dtype)
            for i, a, own_low in zip(adapted, grad_a.chunk(len(adapted)), low.chunk(len(adapted), 1), strict=True):
                factor_grads += [a.float(), (own_low.T @ grads[i]).T.float()]

        grad_x = grad_up = None
        if any(ctx.needs_input_grad[4:6]):
            for base, grad in zip(bases, grads, strict=True):
                grad_x = base.matrix.accumulate(grad, grad_x)
            grad_x = bases[0].matrix.finish(grad_x, dtype)
            if factors:
                grad_x.addmm_(grad_low, _stacked(factors[::2]).to(dtype))
            grad_x = grad_x.to(given[0].dtype)
            if up is not None:
                grad_x, grad_up = gate_backward(grad_x, x, up, activation)
        return None, None, None, None, grad_x, grad_up, *factor_grads


def project(
    x: Tensor,
    bases: Sequence[Frozen],
    factors: Sequence[Factors | None],
    scale: float = 1.0,
    gated: tuple[Tensor, str] | None = None,
) -> list[Tensor]:
    """x @ W.T + bias + scale * x @ A.T @ B.T for each base; the bases have one format.

    With `gated=(up, activation)` the input is activation(x) * up, which is then not saved.
    """
    up, activation = (gated[0].reshape(-1, x.shape[-1]), gated[1]) if gated else (None, "")
    adapted = [i for i, pair in enumerate(factors) if pair]
    flat = [factor for pair in factors if pair for factor in pair]
    outputs = _Project.apply(bases, adapted, scale, activation, x.reshape(-1, x.shape[-1]), up, *flat)
    return [out.view(*x.shape[:-1], out.shape[-1]) for out in outputs]
