"""Hidden states in, per-token log-probabilities out, in one pass over the head and with no tokens x vocabulary.

A token's gradient is known in forward: the target's row of the head, less the probability-weighted mean of the
other rows. Both that mean and the softmax's sum are built a vocabulary tile at a time, with a running maximum.
The target is kept out of the running sums, so that a confident token's small gradient is not lost to cancellation.

A head that is itself trained takes a second pass, in backward.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from loratune.kernels.choosing.choice import op
from loratune.kernels.lora import Frozen
from loratune.kernels.matrices import blocks
from loratune.kernels.support import product_dtype, support


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: scale it, then soft-cap it."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def at_temperature(self, temperature: float) -> "LogitTransform":
        """The transform whose result is this one's, divided by `temperature`."""
        return LogitTransform(self.scale / temperature, self.softcap and self.softcap / temperature)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """The transform's derivative, from its result."""
        return self.scale * (1 - (transformed / self.softcap).square()) if self.softcap else self.scale


def logprobs_reference(logits: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float(), targets, reduction="none")


@op
def fold_tile(raw: Tensor, targets: Tensor, top: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor, Tensor]:
    """A tile's gradient weights, their softmax sum, and the new running maximum. It may overwrite `raw`.

    `targets` counts from the tile's first column; the target's own entry is left out.
    """
    logits = transform(raw)
    slope = transform.slope(logits)
    column = targets.clamp(0, raw.shape[1] - 1)
    logits.scatter_(1, column, logits.gather(1, column).masked_fill_(column == targets, -torch.inf))
    top = torch.maximum(top, logits.amax(1, keepdim=True))
    weights = logits.sub_(top).exp_()
    total = weights.sum(1, keepdim=True)
    if transform.scale != 1 or transform.softcap:  # torch.compile cannot compare dataclasses
        weights.mul_(slope)
    return weights.to(raw.dtype), total, top


@dataclass(frozen=True)
class _Others:
    """Sums over each token's whole vocabulary but its target, each term weighted by exp(logit - top)."""

    top: Tensor  # [tokens, 1]: the highest logit
    total: Tensor  # [tokens, 1]: of the weights
    rows: Tensor | None  # [tokens, width]: of the head's rows, if a gradient is wanted


def _tile_ranges(hidden: Tensor, head: Frozen) -> Iterator[tuple[int, int]]:
    rows = head.matrix.rows
    step = max(256, support(hidden.device).tile_elements // max(hidden.shape) // 256 * 256)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def _tile(head: Frozen, start: int, stop: int, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """These tokens' weights and biases."""
    return head.matrix.tile(start, stop, dtype), None if head.bias is None else head.bias[start:stop].to(dtype)


def _raw_logits(hidden: Tensor, tile: Tensor, bias: Tensor | None) -> Tensor:
    """[tokens, the tile's rows]"""
    return blocks.product(hidden, tile.T) if bias is None else F.linear(hidden, tile, bias)


def _sum_others(hidden: Tensor, targets: Tensor, head: Frozen, transform: LogitTransform, train: bool) -> _Others:
    top = hidden.new_full((len(hidden), 1), torch.finfo(torch.float32).min, dtype=torch.float32)
    total = torch.zeros_like(top)
    rows = torch.zeros_like(hidden, dtype=torch.float32) if train else None
    for start, stop in _tile_ranges(hidden, head):
        tile, bias = _tile(head, start, stop, hidden.dtype)
        raw = _raw_logits(hidden, tile, bias)
        weights, tile_total, new_top = fold_tile(raw, targets[:, None] - start, top, transform)

        decay = (top - new_top).exp_()  # the sums so far were weighted against the old top
        top = new_top
        total = torch.addcmul(tile_total, total, decay)
        if rows is not None:
            rows.mul_(decay).add_(blocks.product(weights, tile))
        del tile, raw, weights
    return _Others(top, total, rows)


class _LogProbs(torch.autograd.Function):
    """Also gives each target's logit, for `_TrainHead`."""

    @staticmethod
    def forward(
        ctx: Any, given: Tensor, targets: Tensor, head: Frozen, transform: LogitTransform, train: bool
    ) -> tuple[Tensor, Tensor]:
        hidden = given.to(product_dtype(given))
        others = _sum_others(hidden, targets, head, transform, train)

        own_rows = head.matrix.take(targets).float()  # [tokens, width]
        own_logits = (own_rows * hidden).sum(1, keepdim=True)
        if head.bias is not None:
            own_logits = own_logits + head.bias[targets, None]
        own_logits = transform(own_logits)
        log_odds = own_logits - others.top - others.total.log()  # of the target against all the others

        if others.rows is not None:
            log_odds_slope = own_rows.mul_(transform.slope(own_logits)).sub_(others.rows.div_(others.total))
            ctx.save_for_backward(log_odds_slope.mul_(torch.sigmoid(-log_odds)))
            ctx.dtype = given.dtype
        ctx.mark_non_differentiable(own_logits)
        ctx.set_materialize_grads(False)
        return F.logsigmoid(log_odds).squeeze(1), own_logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return (ctx.saved_tensors[0] * grad[:, None]).to(ctx.dtype), None, None, None, None


class TrainedHead(Frozen, Protocol):
    @property
    def weight(self) -> Tensor:
        """The parameter that `matrix` reads."""


class _TrainHead(torch.autograd.Function):
    """Passes log-probabilities on. Backward makes the logits again, a tile at a time, for the head's own gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        logprobs: Tensor,
        own_logits: Tensor,
        hidden: Tensor,
        targets: Tensor,
        head: TrainedHead,
        transform: LogitTransform,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(logprobs[:, None], own_logits, hidden, targets[:, None])
        ctx.head = head
        ctx.transform = transform
        return logprobs.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logprobs, own_logits, given, targets = ctx.saved_tensors  # all but `given` are [tokens, 1]
        head = ctx.head
        transform = ctx.transform
        hidden = given.to(product_dtype(given))
        log_total = own_logits - logprobs
        own_excess = logprobs.expm1()  # the target's probability, less one

        grad_weight = torch.empty_like(head.weight)
        grad_bias = None if head.bias is None else torch.empty_like(head.bias)
        for start, stop in _tile_ranges(hidden, head):
            logits = transform(_raw_logits(hidden, *_tile(head, start, stop, hidden.dtype)))
            slope = transform.slope(logits)
            excess = logits.sub_(log_total).exp_()
            column = (targets - start).clamp(0, stop - start - 1)
            excess.scatter_(1, column, torch.where(column == targets - start, own_excess, excess.gather(1, column)))
            grad_logits = excess.mul_(-grad[:, None] * slope)
            grad_weight[start:stop] = grad_logits.to(hidden.dtype).T @ hidden
            if grad_bias is not None:
                grad_bias[start:stop] = grad_logits.sum(0)
            del logits, slope, excess, grad_logits
        return grad, None, None, None, None, None, grad_weight, grad_bias


def token_logprobs(hidden: Tensor, targets: Tensor, head: Frozen, transform: LogitTransform) -> Tensor:
    """From [tokens, width] and [tokens] to [tokens], in fp32."""
    train = hidden.requires_grad and torch.is_grad_enabled()
    return _LogProbs.apply(hidden, targets, head, transform, train)[0]


def trained_head_logprobs(hidden: Tensor, targets: Tensor, head: TrainedHead, transform: LogitTransform) -> Tensor:
    """The same, with a gradient for the head too."""
    train = hidden.requires_grad and torch.is_grad_enabled()
    logprobs, own_logits = _LogProbs.apply(hidden, targets, head, transform, train)
    return _TrainHead.apply(logprobs, own_logits, hidden.detach(), targets, head, transform, head.weight, head.bias)
