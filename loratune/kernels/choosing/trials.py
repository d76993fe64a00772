"""The inputs on which the first-use check tries each device kernel: awkward ones, and one of a real size to time."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from loratune.kernels.attention import Attention, Queries
from loratune.kernels.gate import ACTIVATIONS
from loratune.kernels.logprobs import LogitTransform
from loratune.kernels.matrices.formats import Format
from loratune.kernels.matrices.fp8 import E4M3
from loratune.kernels.matrices.int8 import BLOCK
from loratune.kernels.matrices.low_bit import FEW_ROWS
from loratune.kernels.matrices.matrix import Matrix

Arguments = tuple[Any, ...]
# Tokens, outputs and inputs. Triton builds other code for widths that 16 does not divide, so both kinds are here.
AWKWARD = [(131, 272, 320), (3, 75, 100)]
TIMED = (4096, 4096, 4096)
_BYTE_RANGES = {"scales": (120, 127), "zeros": (0, 16)}  # these scales are moderate, as exponents and as FP8


def _tensors_of(matrix: Matrix) -> dict[str, Any]:
    return {name: part for name, part in vars(matrix).items() if isinstance(part, Tensor)}


class Inputs:
    """Seeded arguments for each op, by a method of the op's name."""

    def __init__(self, device: torch.device, dtype: torch.dtype, quantization: str = "mxfp4-g32") -> None:
        """`quantization` is for the ops that serve several formats."""
        self.device = device
        self.dtype = dtype
        self.quantization = quantization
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

    def fp8_codes(self, *shape: int) -> Tensor:
        return (50 * self.floats(*shape)).clamp(-400, 400).to(E4M3)

    def quantize_fp8(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        return [(self.activations(tokens, inputs), None), *self.quantize_scaled(tokens, outputs, inputs)]

    def fp8_product(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        base = (
            self.fp8_codes(tokens, inputs),
            self.scales(tokens),
            self.fp8_codes(outputs, inputs),
            self.scales(outputs),
        )
        return [(*base, *terms) for _, _, _, _, *terms in self.scaled_product(tokens, outputs, inputs)]

    def fp8_transposed_product(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        base = self.fp8_codes(tokens, outputs), self.scales(tokens), self.fp8_codes(outputs, inputs)
        return [(*base, total, self.dtype) for total in (None, self.floats(tokens, inputs) * 100)]

    def norm_forward(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        x = self.activations(tokens, inputs)
        return [(x, self.floats(inputs), 1e-5, offset) for offset in (0.0, 1.0)]

    def norm_backward(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        x = self.activations(tokens, inputs)
        inverse = (x.float().square().mean(1, keepdim=True) + 1).rsqrt()
        return [(self.floats(tokens, inputs), x, self.floats(inputs), inverse, offset) for offset in (0.0, 1.0)]

    def turn(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        heads = max(3, outputs // 128)
        width = 128 if inputs % 16 == 0 else 20
        cos, sin = self.floats(2, 1, 1, tokens, width)
        by_token = self.floats(1, tokens, heads, width).transpose(1, 2)
        by_head = self.floats(1, heads, tokens, width)
        return [(by_token, cos, sin, 1), (by_head, cos, sin, -1)]

    def gate_forward(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        return [(3 * self.floats(tokens, outputs), self.floats(tokens, outputs), name) for name in ACTIVATIONS]

    def gate_backward(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        return [(self.floats(tokens, outputs), *args) for args in self.gate_forward(tokens, outputs, inputs)]

    def fold_tile(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        def case(rows: int, width: int, transform: LogitTransform) -> Arguments:
            # Some targets lie in other tiles, and some rows have had a higher logit already.
            targets = torch.randint(-width // 2, 2 * width, (rows, 1), generator=self.generator, device=self.device)
            return 3 * self.floats(rows, width), targets, 10 * self.floats(rows, 1).float(), transform

        return [case(tokens, outputs, LogitTransform()), case(2, 9 * outputs, LogitTransform(2.0, 5.0))]

    def fp32_product(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        wide = self.floats(tokens, outputs)
        low = self.floats(tokens, 32)
        return [(low.T, wide), (wide.T, low[:, 16:])]

    def bounds(self, *rows: int) -> Tensor:
        return torch.tensor(rows, dtype=torch.int32, device=self.device)

    def sort_into_groups(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        chosen = torch.randint(5, (tokens, 9), generator=self.generator, device=self.device)
        return [(chosen.masked_fill(chosen == 2, 0), 6)]  # one group in the middle is empty, and the last

    def grouped_product(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        bounds = self.bounds(tokens // 9, tokens // 5, tokens // 5, tokens)  # rows of no group, and an empty group
        scales = self.scales(3 * outputs).view(3, outputs, 1)
        codes = self.codes(3, outputs, inputs)
        operands: list[Arguments] = [
            (self.floats(3, outputs, inputs).mT, None, bounds, False, 1.5),
            (self.floats(3, 16, outputs), None, bounds, True),
            (codes.mT, scales.mT, bounds, False),
            (codes, scales, bounds, False),
        ]
        return [
            (self.floats(tokens, stack.shape[2]), self.floats(tokens, stack.shape[1]), stack, *rest)
            for stack, *rest in operands
        ]

    def packed_matrix(self, rows: int, columns: int) -> Matrix:
        stored_as = Format(self.quantization, rows, columns, self.dtype)
        matrix = stored_as.view(torch.empty(stored_as.nbytes, dtype=torch.uint8, device=self.device))
        for name, part in _tensors_of(matrix).items():
            if part.is_floating_point():
                part.uniform_(*((500, 900) if name == "divisors" else (0.01, 0.03)), generator=self.generator)
            elif name in _BYTE_RANGES:
                part.random_(*_BYTE_RANGES[name], generator=self.generator)
            else:
                part.random_(256, generator=self.generator)
                part.masked_fill_(part & 127 == 127, 0)  # in FP8, these are not numbers
        return matrix

    def unpack(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        matrix: Any = self.packed_matrix(outputs + 2, inputs + inputs % 2).slice(2, outputs + 2)
        return [(matrix.codes, matrix, self.dtype)]

    def few_row_product(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        matrix = self.packed_matrix(outputs + 2, inputs + inputs % 2).slice(2, outputs + 2)
        return [(self.floats(min(tokens, FEW_ROWS), matrix.columns), matrix)]

    def packed_product(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        inputs += -inputs % (BLOCK if self.quantization in ("nf4", "fp4") else 2)
        matrix = self.packed_matrix(3 * outputs, inputs)
        bounds = self.bounds(tokens // 9, tokens // 5, tokens // 5, tokens)
        return [
            (self.floats(tokens, outputs), self.floats(tokens, inputs), matrix, bounds, True),
            (self.floats(tokens, inputs), self.floats(tokens, outputs), matrix, bounds, False),
        ]

    def grouped_outer_product(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        bounds = self.bounds(0, tokens // 5, tokens // 5, tokens)
        return [(self.floats(tokens, rank), self.floats(tokens, inputs), bounds) for rank in (16, 37)]

    def causal_convolution(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        x = self.floats(2, tokens, outputs)
        return [(x, self.floats(outputs, 4), self.floats(outputs), True), (x, self.floats(outputs, 3), None, False)]

    def gated_delta_rule(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        shape = 2, tokens, max(2, outputs // 256)
        log_decay = -self.floats(*shape).float().sigmoid() / 8  # slow, so that the state matters from chunk to chunk
        return [(*self.floats(3, *shape, 128), log_decay, self.floats(*shape).sigmoid())]

    def packed_attention(self, tokens: int, outputs: int, inputs: int) -> list[Arguments]:
        tokens = max(tokens, 7)  # with one-token examples alone, two gradients are zero and only rounding is compared
        lengths = [n for n in (tokens // 2, 1, *[tokens // 16] * 7) if n]
        lengths.append(tokens - sum(lengths))
        boundaries = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.device)
        groups = max(2, outputs // 512)
        q, k, v = (self.floats(tokens, heads, 128) for heads in (4 * groups, groups, groups))
        whole = [(q, k, v, lengths, boundaries, Attention(0.07, window)) for window in (None, 5)]

        last = [(length + 1) // 2 for length in lengths]
        queries = Queries(last, torch.tensor([0, *accumulate(last)], dtype=torch.int32, device=self.device))
        return [*whole, *((q[: sum(last)], *args[1:], queries) for args in whole)]


def with_gradients(function: Callable[..., Tensor], count: int) -> Callable[..., tuple[Tensor, ...]]:
    """For an op under autograd, whose result has its first argument's shape: the result and `count` gradients."""

    def both_ways(*args: Any) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in args[:count]]
        with torch.enable_grad():
            out = function(*leaves, *args[count:])
            gradients = torch.autograd.grad(out, leaves, args[0].flip(0))
        return out.detach(), *(gradient.to(out.dtype) for gradient in gradients)  # none is more exact than the result

    return both_ways


def copied(value: Any, device: torch.device, widen: bool = False) -> Any:
    """Arguments on `device`, safe to overwrite. With `widen`, every float but a code is fp32."""
    if isinstance(value, Queries):
        return Queries(value.lengths, value.boundaries.to(device))
    if isinstance(value, Matrix):
        return replace(value, **{name: copied(part, device) for name, part in _tensors_of(value).items()})
    if isinstance(value, tuple):
        return tuple(copied(item, device, widen) for item in value)
    if isinstance(value, Tensor) and widen and value.is_floating_point() and value.dtype != E4M3:
        return value.to(device, torch.float32, copy=True)
    if isinstance(value, Tensor):  # with its strides and offset, which a plain copy would tidy away
        elements = value.untyped_storage().nbytes() // value.element_size()
        memory = value.as_strided((elements,), (1,), 0).to(device, copy=True)
        return memory.as_strided(value.shape, value.stride(), value.storage_offset())
    return torch.float32 if widen and isinstance(value, torch.dtype) else value
