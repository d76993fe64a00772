"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), a chunk of tokens at a time.

Each head keeps a state S of [key width, value width]. At each token the state decays, learns a share `beta` of what it
gets wrong about the token's value, and is read by the query:

    S = exp(log_decay) S;   S += outer(k, beta (v - k S));   out = q S
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from loratune.kernels.choosing.choice import kernel_op

_LONGEST_CHUNK = 64
_EPSILON = 1e-6


def _in_chunks(x: Tensor, count: int, size: int) -> Tensor:
    """[sequences, tokens, heads, ...] as [chunks, sequences, heads, size, ...], in fp32."""
    missing = count * size - x.shape[1]
    if missing:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, missing))
    return x.unflatten(1, (count, size)).transpose(0, 1).transpose(2, 3).float().contiguous()


def _unit(x: Tensor, scale: float = 1.0) -> Tensor:
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()
    return x * (scale * (squares + _EPSILON).rsqrt())


@kernel_op
def gated_delta_rule(
    q: Tensor,  # [sequences, tokens, heads, key width]
    k: Tensor,  # the same
    v: Tensor,  # [sequences, tokens, heads, value width]
    log_decay: Tensor,  # [sequences, tokens, heads]
    beta: Tensor,  # the same
) -> Tensor:
    """From an empty state. Queries and keys are brought to unit length first. The result has the shape of `v`."""
    tokens = v.shape[1]
    dtype = v.dtype
    count = -(-tokens // _LONGEST_CHUNK)
    size = -(-tokens // count)  # even chunks leave almost no padding
    q, k, v, log_decay, beta = (_in_chunks(x, count, size) for x in (q, k, v, log_decay, beta))
    q = _unit(q, q.shape[-1] ** -0.5)
    k = _unit(k)

    # What is left, at each token, of an earlier token of its chunk, and of the state that the chunk started with.
    summed = log_decay.cumsum(-1)
    is_later = torch.ones(size, size, dtype=torch.bool, device=v.device).triu(1)
    between = (summed[..., :, None] - summed[..., None, :]).masked_fill(is_later, -torch.inf).exp()
    since_start = summed.exp()[..., None]
    until_end = between[..., -1, :, None]

    # A token's correction depends on those before it in the chunk, which makes a triangular system.
    system = (k @ k.mT) * (between * beta[..., None])
    solved = torch.linalg.solve_triangular(system, beta.diag_embed(), upper=False, unitriangular=True)
    scores = (q @ k.mT) * between

    state = None
    outputs = []
    chunks = zip(q, k, v, solved, scores, since_start, until_end, strict=True)
    for index, (own_q, own_k, own_v, own_solved, own_scores, from_start, to_end) in enumerate(chunks):
        if state is None:
            corrections = own_solved @ own_v
            outputs.append(own_scores @ corrections)
        else:
            corrections = own_solved @ torch.addcmul(own_v, from_start, own_k @ state, value=-1)
            outputs.append(torch.addcmul(own_scores @ corrections, from_start, own_q @ state))
        if index < count - 1:
            learnt = own_k.mT @ (corrections * to_end)
            state = learnt if state is None else torch.addcmul(learnt, from_start[..., -1:, :], state)
    return torch.cat([out.transpose(1, 2) for out in outputs], 1)[:, :tokens].to(dtype)
