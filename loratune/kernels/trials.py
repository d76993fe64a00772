"""The inputs on which the first-use check tries each device kernel: awkward ones, and one of a real size to time."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from loratune.kernels.attention import Attention
from loratune.kernels.int8 import BLOCK

Arguments = tuple[Any, ...]
# Tokens, outputs and inputs. Triton builds other code for widths that 16 does not divide, so both kinds are here.
AWKWARD = [(131, 272, 320), (3, 75, 100)]
TIMED = (4096, 4096, 4096)


class Inputs:
    """Seeded arguments for each op, by a method of the op's name."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator(device).manual_seed(0)  # the run's own random state stays untouched

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=self.dtype)

    def codes(self, *shape: int) -> Tensor:
        return torch.randint(-127, 128, shape, generator=self.generator, device=self.device, dtype=torch.int8)

    def scales(self, count: int) -> Tensor:
        return (torch.rand(count, generator=self.generator, device=self.device) + 0.5) / 127

    def activations(self, tokens: int, width: int) -> Tensor:
        x = self.floats(tokens, width)
        x[:, 5::97] *= 50  # outlier channels
        x[1::50] = 0
        return x

    def quantize_rotated(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        return [(self.activations(tokens, inputs),), (self.activations(2, 8 * inputs),)]

    def quantize_scaled(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        return [(self.activations(rows, n), self.scales(n)) for rows, n in ((tokens, outputs), (2, 8 * outputs))]

    def scaled_product(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        inputs += -inputs % BLOCK
        base = self.codes(tokens, inputs), self.scales(tokens), self.codes(outputs, inputs), self.scales(outputs)
        low_ranks = [(self.floats(tokens, 2 * r)[:, r:], self.floats(outputs, r).T) for r in (16, 21)]
        terms = (None, low_ranks[0]), (self.floats(outputs), low_ranks[1]), (None, None)
        return [(*base, bias, low_rank, self.dtype) for bias, low_rank in terms]

    def scaled_transposed_product(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        inputs += -inputs % BLOCK
        base = self.codes(tokens, outputs), self.scales(tokens), self.codes(outputs, inputs)
        return [(*base, None), (*base, self.floats(tokens, inputs).float() * 100)]

    def packed_attention(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        tokens = max(tokens, 7)  # with one-token examples alone, two gradients are zero and only rounding is compared
        lengths = [n for n in (tokens // 2, 1, *[tokens // 16] * 7) if n]
        lengths.append(tokens - sum(lengths))
        boundaries = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.device)
        groups = max(2, outputs // 512)
        q, k, v = (self.floats(tokens, heads, 128) for heads in (4 * groups, groups, groups))
        return [(q, k, v, lengths, boundaries, Attention(0.07, window)) for window in (None, 5)]


def with_gradients(attend: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    """Attention runs under autograd, so its backward is tried through its gradients."""

    def both_ways(*args: Any) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in args[:3]]
        with torch.enable_grad():
            out = attend(*leaves, *args[3:])
            return out.detach(), *torch.autograd.grad(out, leaves, args[0].flip(0))

    return both_ways


def copied(value: Any, device: torch.device, widen: bool = False) -> Any:
    """Arguments on `device`, safe to overwrite. With `widen`, every float is fp32."""
    if isinstance(value, tuple):
        return tuple(copied(item, device, widen) for item in value)
    if isinstance(value, Tensor):
        return value.to(device, torch.float32 if widen and value.is_floating_point() else value.dtype, copy=True)
    return torch.float32 if widen and isinstance(value, torch.dtype) else value
