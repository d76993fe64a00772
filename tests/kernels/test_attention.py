from itertools import accumulate

import pytest
import torch
from torch.nn.attention import varlen

from loratune.kernels import attention
from loratune.kernels.attention import Attention, Queries, attention_reference, packed_attention
from loratune.kernels.attention.short import short_attention
from loratune.kernels.cuda import attention as cuda_attention
from loratune.kernels.cuda.attention import packed_attention as varlen_attention
from tests.kernels.parity import assert_parity

LENGTHS = [1, 21, 4, 9]
BOUNDARIES = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32)
KINDS = {
    "causal": Attention(0.3),
    "window": Attention(0.3, window=5),
    "window of the longest": Attention(0.3, window=21),
    "soft cap": Attention(0.3, window=11, softcap=1.5),
    "sinks": Attention(0.3, sinks=torch.arange(4.0)),
}


def heads(dtype, width=8):
    return [torch.randn(sum(LENGTHS), count, width).to(dtype) for count in (4, 2, 2)]


def assert_attends(function, kind, inputs):
    assert_parity(
        lambda *qkv: function(*qkv, LENGTHS, BOUNDARIES, kind),
        lambda *qkv: attention_reference(*qkv, LENGTHS, kind),
        *inputs,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_packed_attention(machine, monkeypatch, dtype, kind):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 8)
    assert_attends(packed_attention, KINDS[kind], heads(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lengths", [[3], [1, 40, 2, 16, 2], [33, 70, 32], [64, 200, 1, 129, 65, 200]], ids=str)
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_short_attention_across_bands(dtype, lengths, key_heads):
    shapes = (4, 8), (key_heads, 8), (key_heads, 12)
    assert_parity(
        lambda *qkv: short_attention(*qkv, lengths, 0.3),
        lambda *qkv: attention_reference(*qkv, lengths, Attention(0.3)),
        *(torch.randn(count, sum(lengths), width).to(dtype).transpose(0, 1) for count, width in shapes),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_queries_that_are_the_last_of_their_examples(machine, monkeypatch, dtype, kind):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 8)
    last = [1, 10, 4, 2]
    queries = Queries(last, torch.tensor([0, *accumulate(last)], dtype=torch.int32))
    rows = torch.cat([torch.arange(stop - count, stop) for stop, count in zip(BOUNDARIES[1:], last, strict=True)])
    assert_parity(
        lambda q, k, v: packed_attention(q[rows], k, v, LENGTHS, BOUNDARIES, KINDS[kind], queries),
        lambda *qkv: attention_reference(*qkv, LENGTHS, KINDS[kind])[rows],
        *heads(dtype),
    )


def test_short_attention_keeps_an_overflow_inside_its_example():
    q, k, v = (x.requires_grad_() for x in heads(torch.float32))
    own = (torch.arange(len(q)) >= 22) & (torch.arange(len(q)) < 26)
    out = short_attention(*(x.masked_fill(own[:, None, None], torch.inf) for x in (q, k, v)), LENGTHS, 0.3)
    assert all(x[~own].isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


def test_a_token_sees_only_its_window_in_its_own_example():
    q, k, v = heads(torch.float32)
    v.requires_grad_()
    out = packed_attention(q, k, v, LENGTHS, BOUNDARIES, KINDS["window"])
    for token, visible in ((20, range(16, 21)), (23, range(22, 24))):
        (grad,) = torch.autograd.grad(out[token].sum(), v, retain_graph=True)
        assert grad.any((1, 2)).nonzero().flatten().tolist() == list(visible)


def flash(q, k, v, starts, key_starts, longest, key_longest, *, scale=None, window_size=(-1, -1), enable_gqa=False):
    """What torch documents for varlen_attn, as one dense mask."""
    assert (enable_gqa or q.shape[1] == k.shape[1]) and longest == key_longest == starts.diff().max()
    position = torch.arange(len(q))
    example, behind = torch.bucketize(position, key_starts, right=True), position[:, None] - position
    left, right = (len(q) if side < 0 else side for side in window_size)
    mask = (example[:, None] == example) & (behind <= left) & (-behind <= right)
    qkv = (x.transpose(0, 1).float() for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*qkv, mask, scale=scale, enable_gqa=True)
    return out.transpose(0, 1).to(q.dtype)


def flash_of_torch_2_11(*args, scale=None, window_size=(-1, -1)):
    return flash(*args, scale=scale, window_size=window_size)


@pytest.mark.parametrize("stand_in", [flash, flash_of_torch_2_11])
@pytest.mark.parametrize("kind", ["causal", "window", "window of the longest"])
def test_varlen_is_asked_for_the_right_mask(monkeypatch, stand_in, kind):
    monkeypatch.setattr(varlen, "varlen_attn", stand_in)
    monkeypatch.setattr(cuda_attention, "by_example", None)
    assert_attends(varlen_attention, KINDS[kind], heads(torch.bfloat16))


def test_torch_accepts_our_varlen_call_both_ways():
    qkv = [x.to("meta").requires_grad_() for x in heads(torch.bfloat16)]
    out = varlen_attention(*qkv, LENGTHS, BOUNDARIES.to("meta"), KINDS["window"])
    assert [grad.shape for grad in torch.autograd.grad(out.sum(), qkv)] == [x.shape for x in qkv]


@pytest.mark.parametrize(
    ("kind", "dtype", "width", "reason"),
    [
        ("soft cap", torch.bfloat16, 8, "soft caps"),
        ("causal", torch.float32, 8, "float32"),
        ("causal", torch.bfloat16, 12, "width 12"),
    ],
)
def test_what_varlen_cannot_do_falls_back_and_says_so_once(said, kind, dtype, width, reason):
    cuda_attention._varlen_fits.cache_clear()
    for _ in range(2):
        assert_attends(varlen_attention, KINDS[kind], heads(dtype, width))
    assert len({record.created for record in said.records if reason in record.message}) == 1
