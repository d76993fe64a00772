"""Float products of many tokens, in blocks of rows where a CPU is faster so.

oneDNN loses up to a third of its bf16 rate on some odd numbers of rows, and some on an input that outgrows the cache.
Blocks leave one short odd product. Every sum stays whole, so nothing is rounded twice.
"""

import torch
from torch import Tensor

from loratune.kernels.support import support


def product_into(out: Tensor, x: Tensor, right: Tensor, keep: bool) -> Tensor:
    """Writes x @ right to `out`, or with `keep` adds it to what is there."""
    size = support(x.device).bf16_block_rows
    if size is None or x.dtype != torch.bfloat16 or len(x) <= size:
        return out.addmm_(x, right, beta=int(keep))
    for own_out, block in zip(out.split(size), x.split(size), strict=True):
        own_out.addmm_(block, right, beta=int(keep))
    return out


def product(x: Tensor, right: Tensor) -> Tensor:
    """x @ right."""
    return product_into(x.new_empty(len(x), right.shape[1]), x, right, keep=False)
