"""Decoding on cards, where tokens reach the host a step late."""

import pytest
import torch

from loratune.generate.completions import complete
from loratune.generate.sampling import Sampling
from loratune.generate.stops import Stops
from loratune.kernels.attention import Attention, attention_reference
from loratune.kernels.attention.cached import CachedPrompts, KeysAndValues, cached_attention
from loratune.kernels.choosing import choice
from loratune.kernels.choosing.agreement import disagreement
from loratune.kernels.choosing.catalog import KERNELS
from loratune.kernels.matrices.formats import Format
from tests.generate.models import placed_model


def test_rows_that_end_early_leave_the_others_as_they_would_be_alone(small):
    prompts = [[5, 17, 200, 31, 8], [44, 9]]
    sampling, stops = Sampling(5, temperature=1.0), Stops(range(0, 320, 3))
    seeds = [range(6), range(6, 10)]
    with placed_model(small.model, adapter=small.adapter, strategy="device_map", devices=2) as model:
        together = [each for own in complete(model, prompts, seeds, sampling, stops) for each in own]
        longest = max(range(10), key=lambda seed: len(together[seed].ids))
        ((alone,),) = complete(model, [prompts[longest // 6]], [[longest]], sampling, stops)
    assert alone == together[longest]
    assert min(len(each.ids) for each in together) + 2 <= len(alone.ids)
    assert not any(token in stops.ids for each in together for token in each.ids[:-1])


def test_scores_too_large_for_16_bits_are_kept_in_fp32():
    torch.manual_seed(0)
    q, k, v = (torch.randn(9, heads, 16).half() for heads in (4, 2, 2))
    q[..., 0] = k[..., 0] = 300
    keys, values = (x.transpose(0, 1).cuda() for x in (k, v))
    prompts = CachedPrompts(KeysAndValues(keys[:, :6], values[:, :6]), None, None)
    out = cached_attention(q[-1:].cuda(), KeysAndValues(keys[:, 6:], values[:, 6:]), prompts, Attention(0.25))
    expected = attention_reference(q.float(), k.float(), v.float(), [9], Attention(0.25))[-1:]
    torch.testing.assert_close(out.cpu().float(), expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("name", ["nf4", "e4m3-g128", "mxfp4-g32", "nvfp4-g16", "int4-g32"])
def test_a_product_of_few_rows_unpacks_no_weight(name, monkeypatch):
    torch.manual_seed(0)
    stored_as = Format(name, 40, 128, torch.bfloat16)
    raw = torch.randint(40, 64, (stored_as.nbytes,), dtype=torch.uint8)  # finite, as any kind of scale
    x, bias, low, b = (torch.randn(shape).bfloat16() for shape in [(3, 128), (24,), (3, 4), (4, 24)])
    weight = stored_as.view(raw).tile(8, 32, torch.float32)
    bias, b = (term * weight.std().item() for term in (bias, b))
    matrix = stored_as.view(raw.cuda()).slice(8, 32)
    monkeypatch.setattr(type(matrix), "tile", None)
    kernel = KERNELS["few_row_product"]
    monkeypatch.setitem(choice.kernels, (kernel.name, torch.device("cuda:0")), kernel.device_code())
    out = matrix.product(x.cuda(), bias.cuda(), (low.cuda(), b.cuda()))
    assert disagreement(out.cpu(), x.float() @ weight.T + bias + low.float() @ b.float()) is None
