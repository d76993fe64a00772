"""FP8 products, forward and backward, from one stored copy of the weight.

Both factors are rounded to E4M3 with one scale a row. Backward folds the weight's row scales into the output gradient,
rounds that by token, and multiplies by the same codes. Nothing is rotated, as it is for int8: a float keeps the same
relative error beside an outlier.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from loratune.kernels.choosing.choice import kernel_op
from loratune.kernels.matrices.low_bit import E4M3Matrix
from loratune.kernels.matrices.matrix import LowRank, Matrix
from loratune.kernels.support import product_dtype, support
from loratune.system.internals import fp8_mm, is_fake

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0


@kernel_op
def quantize_fp8(x: Tensor, column_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes of x * column_scales, [tokens, width], and their scales, [tokens]."""
    values = x.to(torch.float32, copy=True) if column_scales is None else x * column_scales
    scales = torch.maximum(values.amax(1), values.amin(1).neg_()).clamp_(min=1e-30).div_(LARGEST)
    return values.div_(scales[:, None]).to(E4M3), scales


def _has_own_product(codes: Tensor, width: int, dtype: torch.dtype) -> bool:
    """torch's product with a scale for each row needs whole blocks of 16, and gives bf16."""
    fits = codes.shape[1] % 16 == 0 and width % 16 == 0 and dtype == torch.bfloat16
    device = support(codes.device)
    is_known_to_fail = device.capability is not None and device.capability >= (12, 0)  # in cuBLAS, as on an RTX 5090
    return device.fp8 and not is_known_to_fail and fits and len(codes) > 0 and not is_fake(codes)


def _times_transposed(codes: Tensor, scales: Tensor, right: Tensor, right_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """codes @ right.T, with the scales of both sides' rows."""
    if _has_own_product(codes, len(right), dtype):
        # Tensor cores want the contracted dimension contiguous on both sides.
        return fp8_mm(codes.contiguous(), right.contiguous().T, scales[:, None], right_scales[None])

    # bf16 holds every code. In fp16 their sums would overflow.
    wide = support(codes.device).product_dtype(torch.bfloat16) if dtype == torch.bfloat16 else torch.float32
    left = codes.to(wide)
    out = codes.new_empty(len(codes), len(right), dtype=dtype)
    for start, stop in Matrix(*right.shape).tile_ranges(codes.device):
        tile = (left @ right[start:stop].to(wide).T).float()
        out[:, start:stop] = tile.mul_(scales[:, None]).mul_(right_scales[start:stop])
    return out


@kernel_op
def fp8_product(
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    low_rank: LowRank | None,
    dtype: torch.dtype,
) -> Tensor:
    """codes @ weight.T with both sides' scales, plus the bias and the LoRA term: [tokens, the weight's rows]."""
    out = _times_transposed(codes, scales, weight, weight_scales, dtype)
    if low_rank:
        out.addmm_(*low_rank)
    return out if bias is None else out.add_(bias)


@kernel_op
def fp8_transposed_product(
    codes: Tensor, scales: Tensor, weight: Tensor, total: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """codes @ weight with the codes' scales. Adds to `total` in place."""
    out = _times_transposed(codes, scales, weight.T, scales.new_ones(weight.shape[1]), dtype)
    return out if total is None else total.add_(out)


@dataclass
class FP8Matrix(E4M3Matrix):
    """Stored as a checkpoint in FP8 by channel is, and multiplied in FP8."""

    def store(self, start: int, weight: Tensor) -> None:
        codes, scales = quantize_fp8.__wrapped__(weight, None)  # type: ignore[attr-defined]
        self.codes[start : start + len(weight)].copy_(codes.view(torch.uint8))
        self.scales[start : start + len(weight), 0].copy_(scales)

    def prepare(self, x: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
        return *quantize_fp8(x, None), product_dtype(x)

    def product(self, x: tuple[Tensor, Tensor, torch.dtype], bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
        codes, scales, dtype = x
        return fp8_product(codes, scales, self.codes.view(E4M3), self.scales.view(-1), bias, low_rank, dtype)

    def accumulate(self, grad: Tensor, total: Tensor | None) -> Tensor:
        codes, scales = quantize_fp8(grad, self.scales.view(-1))
        return fp8_transposed_product(codes, scales, self.codes.view(E4M3), total, grad.dtype)
