"""Work that a step leaves out."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from loratune.data.store import StoredSequence
from loratune.model.batch import pack
from loratune.model.network import Network
from loratune.model.recompute import is_fused_attention
from loratune.placement.single import Single
from loratune.system.internals import dispatch_mode_class
from loratune.system.sizes import GB
from tests.reference import assert_same_step, our_step, peft_step, prefixed_rows, tiny_model, token_rows
from tests.steering import edit_plans

IN_RAM = {"layer_homes": ["host"] * 4, "input_bytes": {"device": 0, "host": GB, "disk": 0}}


@pytest.fixture
def computed(monkeypatch):
    """The rows that go through the layers, and the tokens that they stand for, in each batch of a run."""
    counts, forward = [], Network.forward

    def spy(self, batch):
        if batch.dropout_seed and batch.dropout_seed[0] == 42:
            counts.append((batch.host.input_ids.numel(), sum(batch.lengths)))
        return forward(self, batch)

    monkeypatch.setattr(Network, "forward", spy)
    return counts


@pytest.mark.parametrize("keys", [{}, {"strategy": "offload"}, {"strategy": "device_map", "devices": 2}])
def test_a_shared_prefix_is_computed_once_with_the_same_gradients(tiny, tmp_path, monkeypatch, computed, keys):
    edit_plans(monkeypatch, IN_RAM, recomputed_layers=2, mlp_slice_tokens=16)
    ours = our_step(tiny.model, tiny.adapter, prefixed_rows(), tmp_path, micro_batch_tokens=1000, **keys)
    assert_same_step(ours, peft_step(tiny.model, tiny.adapter, prefixed_rows()))
    assert computed == [(239 - 6 * 11 - 10, 239)]  # the last of the 11 predicts a target in the shortest row


@pytest.mark.parametrize("window", [None, 7])
def test_long_prefixes_that_only_some_share_attend_once(tiny, tmp_path, computed, window):
    prompts = [row["input_ids"] for row in token_rows([70, 40], seed=4)]
    replies = [row["input_ids"] for row in token_rows([9, 5, 6, 2], seed=5)]
    pairs = zip([prompts[0], prompts[0], prompts[1], prompts[1]], replies, strict=True)
    rows = [{"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply} for prompt, reply in pairs]
    model = tiny_model(tmp_path / "model", "mistral", sliding_window=window)
    assert_same_step(our_step(model, tiny.adapter, rows, tmp_path / "out"), peft_step(model, tiny.adapter, rows))
    assert computed == [(242 - 69 - 39, 242)]  # a prompt's last token predicts a target, so each reply has its own


def test_a_shared_prefix_longer_than_the_sliding_window(tiny, tmp_path):
    model = tiny_model(tmp_path / "model", "mistral", sliding_window=7)
    ours = our_step(model, tiny.adapter, prefixed_rows(), tmp_path / "out")
    assert_same_step(ours, peft_step(model, tiny.adapter, prefixed_rows()))


class Ops(dispatch_mode_class()):
    """Counts attention kernels, and products by the shape of their second operand."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if is_fused_attention(func):
            self.counts["attention"] += 1
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm_):
            self.counts[args[-1].shape, args[-1].is_contiguous()] += 1
        if func.overloadpacket is torch.ops.aten.bmm:  # few rows: each thread takes a share of the weight
            shares, inner, width = args[-1].shape
            self.counts[(inner, shares * width), args[-1].is_contiguous()] += 1
        return func(*args, **(kwargs or {}))


def test_a_recomputed_layer_repeats_neither_its_last_product_nor_kept_attention(tiny, tmp_path, monkeypatch):
    def counted(name, **plan):
        ops, forward_backward = Ops(), Single.forward_backward

        def spy(*args):
            with ops:
                forward_backward(*args)

        with monkeypatch.context() as patch:
            patch.setattr(Single, "forward_backward", spy)
            edit_plans(patch, **plan)
            assert_same_step(our_step(tiny.model, tiny.adapter, tiny.rows, tmp_path / name), tiny.expected)
        return ops.counts

    config = AutoConfig.from_pretrained(tiny.model)
    up = (config.hidden_size, config.intermediate_size), False  # in forward, a weight is transposed
    down = (config.intermediate_size, config.hidden_size), False
    whole = counted("whole", recomputed_layers=0)
    again = counted("again", recomputed_layers=2, keeps_attention=False)
    kept = counted("kept", recomputed_layers=2, keeps_attention=True)
    assert kept[up] == again[up] == 1.5 * whole[up] > 0
    assert kept[down] == again[down] == whole[down] > 0
    assert kept["attention"] == whole["attention"] == again["attention"] / 1.5


def test_under_dropout_each_example_has_its_own_prefix(tiny, tmp_path, computed):
    our_step(tiny.model, tiny.adapter, prefixed_rows(), tmp_path, lora_dropout=0.1)
    assert computed == [(239, 239)]


@given(st.lists(st.lists(st.tuples(st.sampled_from([1, 1, 1, 2]), st.integers(0, 3)), min_size=1, max_size=9)))
def test_spreading_a_shared_batch_gives_the_plain_one(rows):
    examples = [
        StoredSequence(np.array([i for i, _ in row]), np.array([-100 if no else i for i, no in row])) for row in rows
    ]
    plain, shared = pack(examples).host, pack(examples, share_prefix=True).host
    spread = shared.spread if len(shared.spread) else slice(None)
    assert shared.input_ids[:, spread].equal(plain.input_ids) and shared.position_ids[:, spread].equal(
        plain.position_ids
    )
    assert (shared.unspread[shared.positions] if len(shared.spread) else shared.positions).equal(plain.positions)
    assert shared.targets.equal(plain.targets)
