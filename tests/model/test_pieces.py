"""Layers that run a few rows at a time, against plain transformers + PEFT."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from loratune.kernels import dropout
from loratune.model.pieces import layer
from loratune.model.pieces.piece import windows
from loratune.train.step import Stepper
from tests.reference import assert_same_step, cosine, moved_adapter, our_step, peft_step, prefixed_rows, tiny_model
from tests.steering import edit_plans

IN_PIECES = {"recomputed_layers": 4, "mlp_slice_tokens": 23}
SPILLED = {"layer_homes": ["disk"] * 4, "input_bytes": {"device": 0, "host": 30_000, "disk": 0}}


@pytest.fixture
def piece_lengths(monkeypatch):
    """Of each micro-batch whose gradient went through a layer in pieces: its pieces' rows."""
    seen = set()
    input_gradient = layer._PiecewiseLayer.input_gradient

    def spy(self, *args):
        seen.add(tuple(window.stop - window.start for window in self._windows))
        return input_gradient(self, *args)

    monkeypatch.setattr(layer._PiecewiseLayer, "input_gradient", spy)
    return seen


@pytest.mark.parametrize(
    ("model_type", "changes", "adapter_options", "strategy"),
    [
        ("llama", {"num_key_value_heads": 4}, {"use_dora": True}, "offload"),
        ("llama", {}, {"target_modules": ["v_proj"]}, "single"),
        # A window, a soft cap, and norms that read the last product of attention and of the MLP.
        ("gemma2", {"head_dim": 16, "sliding_window": 8}, {}, "single"),
    ],
)
def test_every_gradient_is_pefts(tmp_path, monkeypatch, piece_lengths, model_type, changes, adapter_options, strategy):
    model = tiny_model(tmp_path / "model", model_type, **changes)
    adapter = moved_adapter(tmp_path / "adapter", model, **adapter_options)
    rows = prefixed_rows()
    edit_plans(monkeypatch, SPILLED, **IN_PIECES)
    ours = our_step(model, adapter, rows, tmp_path / "out", strategy=strategy, offload_dir=tmp_path / "spill")
    assert_same_step(ours, peft_step(model, adapter, rows))
    assert any(lengths[:6] == (23,) * 6 for lengths in piece_lengths)


def test_dropout_is_that_of_the_whole_row(tiny, tmp_path, monkeypatch, piece_lengths):
    def step(name, **keys):
        return our_step(tiny.model, tiny.adapter, tiny.rows, tmp_path / name, lora_dropout=0.3, **keys)

    monkeypatch.setattr(dropout, "_MOST_ROWS_AT_ONCE", 64)
    monkeypatch.setattr(dropout, "_BLOCK_ROWS", 32)
    whole = step("whole")
    assert cosine(whole, tiny.expected) < 0.99
    edit_plans(monkeypatch, SPILLED, **IN_PIECES)
    assert_same_step(step("pieces", strategy="offload", offload_dir=tmp_path), whole, 1e-5)
    assert (23,) * 6 + (13,) in piece_lengths
    edit_plans(monkeypatch, shortcuts={"pieces": False})
    assert_same_step(step("only the MLP in pieces"), whole, 1e-5)


@pytest.mark.parametrize("rows", [100, 9000])
def test_pieces_of_a_mask_make_up_the_whole(rows):
    x = torch.empty(1, rows, 8)
    whole = dropout.Dropout(0.25, seed=2**64 - 1).mask(x)
    pieces = [dropout.Dropout(0.25, 2**64 - 1, window).mask(x[:, window.rows]) for window in windows(rows, rows // 7)]
    assert torch.equal(torch.cat(pieces, 1), whole)
    assert whole.float().mean() == pytest.approx(0.75, abs=0.05)
    assert not torch.equal(whole[:, :50], whole[:, 2048:2098])


class Products(TorchDispatchMode):
    multiplications = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_", "bmm", "baddbmm_"):
            left, right = args[-2:]
            self.multiplications += left.numel() * right.shape[-1]
        return op(*args, **kwargs or {})


def test_pieces_and_offload_take_hardly_more_products_than_recomputing(tiny, tmp_path, monkeypatch):
    counted = []
    take = Stepper.take

    def counting(*args):
        with Products() as products:
            result = take(*args)
        counted.append(products.multiplications)
        return result

    monkeypatch.setattr(Stepper, "take", counting)
    rows = [{"input_ids": list(range(3, 163))}]
    for name, piece_rows in (("single", None), ("offload", None), ("single", 20)):
        edit_plans(monkeypatch, recomputed_layers=4, mlp_slice_tokens=piece_rows)
        our_step(tiny.model, tiny.adapter, rows, tmp_path, strategy=name, overwrite=True)
    recomputed, offloaded, in_pieces = counted
    assert offloaded == recomputed
    assert in_pieces < 1.07 * recomputed
