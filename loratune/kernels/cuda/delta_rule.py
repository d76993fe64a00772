"""The gated delta rule in a few launches, by the `flash-linear-attention` package."""

from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    out, _ = chunk_gated_delta_rule(q, k, v, g=log_decay, beta=beta, use_qk_l2norm_in_kernel=True)
    return out
