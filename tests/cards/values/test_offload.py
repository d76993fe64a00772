"""Offload over two and three cards, and inputs that leave the card, against plain transformers + PEFT on the CPU."""

import json

import pytest
from standin import counts

from loratune import FineTuner, InputError
from loratune.system import pinning
from loratune.weights.checkpoint import Weights
from tests.cards.expectations import TOLERANCES
from tests.reference import assert_same_step, cosine, our_step
from tests.steering import edit_plans

ON_EVERY_TIER = {
    "layer_homes": ["disk", "device", "host", "disk"],
    "input_bytes": {"device": 20_000, "host": 20_000, "disk": 0},
}
IN_PIECES = {"recomputed_layers": 4, "mlp_slice_tokens": 40}


@pytest.fixture
def four_layers(tiny, tmp_path):
    def step(name, **keys):
        keys = {"micro_batch_tokens": 64, "offload_dir": tmp_path / "offloaded"} | keys
        return our_step(tiny.model, tiny.adapter, tiny.rows, tmp_path / name, **keys)

    return step


def test_three_cards_with_rows_in_pieces_from_every_tier(four_layers, tiny, tmp_path, monkeypatch, no_races):
    edit_plans(monkeypatch, ON_EVERY_TIER, **IN_PIECES)
    assert_same_step(four_layers("out", strategy="offload", devices=3), tiny.expected)
    assert json.loads((tmp_path / "out/plan.json").read_text())["cards"] == 3


def test_two_cards_in_pieces_drop_out_as_one_does_on_whole_rows(step, small, monkeypatch):
    keys = {"lora_dropout": 0.3, "micro_batch_tokens": 21}
    single = step("single", **keys)
    assert cosine(single, small.expected) < 0.99
    edit_plans(monkeypatch, {"layer_homes": ["host", "disk"]}, recomputed_layers=2, mlp_slice_tokens=12)
    assert_same_step(step("offload", strategy="offload", devices=2, **keys), single, 1e-5)


def test_one_card_in_pieces_through_its_kernels_with_inputs_in_ram_and_on_disk(step, small, monkeypatch, no_races):
    one_input = 35 * 64 * 2
    spilled = {"device": 0, "host": one_input, "disk": one_input}
    edit_plans(monkeypatch, recomputed_layers=2, mlp_slice_tokens=20, spilled_inputs=spilled)
    assert_same_step(step(dtype="bf16"), small.expected, TOLERANCES["bf16"])


def test_two_cards_generate_and_evaluate_as_one_does(small, monkeypatch, no_races):
    edit_plans(monkeypatch, {"layer_homes": ["host", "disk"]})
    results = []
    for keys in ({"devices": 1}, {"strategy": "offload", "devices": 2}):
        tuner = FineTuner(small.model, adapter=small.adapter, dtype="fp32", **keys)
        results.append(tuner.generate("w5 w6", max_new_tokens=3, temperature=0))
    assert results[0] == results[1] != ""
    assert tuner.evaluate(small.rows)["eval_loss"] == pytest.approx(small.expected[0], rel=1e-5)


def test_too_little_pinnable_memory_is_refused_before_a_weight_is_read(step, small, monkeypatch):
    def pin_only_once(*args):
        pinned = pin(*args)
        monkeypatch.setenv("STANDIN_NO_PINNING", "1")
        return pinned

    def read_block(self, *args, **kwargs):
        assert str(self.folder) != small.model
        return read(self, *args, **kwargs)

    pin = pinning._pin
    read = Weights.read_block
    monkeypatch.setattr(pinning, "_pin", pin_only_once)
    monkeypatch.setattr(Weights, "read_block", read_block)
    edit_plans(monkeypatch, {"layer_homes": ["host", "host"]}, pinned_bytes=300 * 1024)
    before = counts.pinned
    with pytest.raises(InputError, match=r"needs 300.0 KB of pinned .* more than 150.0 KB.*`max_host_memory: "):
        step(strategy="offload")
    assert counts.pinned - before <= 150 * 1024
