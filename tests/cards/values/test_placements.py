"""Every gradient of the one-process placements on cards, against plain transformers + PEFT on the CPU."""

import pytest
import torch
from standin import counts, uncounted_kernels

from loratune.model.network import Network
from loratune.system import pinning
from loratune.system.internals import empty_pinned_cache
from loratune.system.sizes import GB
from tests.cards.expectations import ELEMENTWISE_KERNELS, INT8_KERNELS, TOLERANCES, kernels_launched, nf4_step
from tests.reference import assert_same_step, cosine, moved_adapter, our_step, peft_step, prefixed_rows, tiny_model
from tests.steering import edit_plans

PLACEMENTS = {
    "single": {"strategy": "single", "devices": [1]},  # not the current card
    "device_map": {"strategy": "device_map", "devices": 2},
    "offload": {"strategy": "offload"},
}
OFF_THE_CARD = {"layer_homes": ["disk", "host"], "input_bytes": {"device": 0, "host": GB, "disk": 0}}
ON_EVERY_TIER = {
    "layer_homes": ["disk", "device", "host", "disk"],
    "input_bytes": {"device": 3e4, "host": 3e4, "disk": 0},
}


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_gradients_match_peft(step, small, monkeypatch, warned, placement, dtype):
    edit_plans(monkeypatch, OFF_THE_CARD)
    with kernels_launched() as kernels:
        ours = step(dtype=dtype, micro_batch_tokens=21, **PLACEMENTS[placement])
    assert_same_step(ours, small.expected, TOLERANCES[dtype])
    assert kernels == (ELEMENTWISE_KERNELS if dtype == "bf16" else set())
    assert not [warning for warning in warned() if "back to" in warning or "self-check" in warning]


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("strategy", ["offload", "device_map"])
def test_four_layers_over_every_tier_or_three_cards(tiny, tmp_path, monkeypatch, no_races, strategy, replay):
    edit_plans(monkeypatch, ON_EVERY_TIER, {"replay": replay}, recomputed_layers=2)
    keys = {"strategy": strategy, "micro_batch_tokens": 64, "offload_dir": tmp_path}
    assert_same_step(our_step(tiny.model, tiny.adapter, tiny.rows, tmp_path / "out", **keys), tiny.expected)


@pytest.mark.parametrize("keeps_attention", [False, True])
def test_recomputed_layers_and_sliced_mlps(step, small, monkeypatch, keeps_attention):
    edit_plans(monkeypatch, recomputed_layers=2, mlp_slice_tokens=16, keeps_attention=keeps_attention)
    assert_same_step(step(dtype="bf16"), small.expected, TOLERANCES["bf16"])


def test_int8_runs_through_its_triton_kernels(step, small):
    with kernels_launched() as kernels:
        ours = step(dtype="bf16", quantization="int8")
    assert_same_step(ours, small.expected, TOLERANCES["int8"])
    assert kernels >= INT8_KERNELS
    assert not uncounted_kernels


@pytest.mark.parametrize(("placement", "dtype"), [("single", "bf16"), ("offload", "fp32"), ("device_map", "fp32")])
def test_nf4(step, small, monkeypatch, placement, dtype):
    edit_plans(monkeypatch, OFF_THE_CARD)
    ours = step(dtype=dtype, quantization="nf4", **PLACEMENTS[placement])
    assert_same_step(ours, nf4_step(small), TOLERANCES[dtype])


def test_dropout_is_replayed_exactly(step, small, monkeypatch):
    keys = {"dtype": "bf16", "lora_dropout": 0.3}
    kept = step("kept", **keys)
    assert cosine(kept, small.expected) < 0.99
    edit_plans(monkeypatch, OFF_THE_CARD, recomputed_layers=2)
    assert_same_step(step("recomputed", **keys), kept, 1e-6)
    assert_same_step(step("offload", strategy="offload", **keys), kept, 1e-6)


def test_a_shared_prefix_and_a_sliding_window_in_varlen_attention(small, tmp_path):
    model = tiny_model(tmp_path / "model", "mistral", num_hidden_layers=2, sliding_window=7)
    rows = prefixed_rows()[1:4]
    ours = our_step(model, small.adapter, rows, tmp_path / "out", dtype="bf16", devices=1)
    assert_same_step(ours, peft_step(model, small.adapter, rows), TOLERANCES["bf16"])


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_families_with_norms_inside_attention(small, tmp_path, family):
    model = tiny_model(tmp_path / "model", family, num_hidden_layers=2, head_dim=16)
    adapter = moved_adapter(tmp_path / "adapter", model)
    ours = our_step(model, adapter, small.rows, tmp_path / "out", dtype="bf16", devices=1)
    assert_same_step(ours, peft_step(model, adapter, small.rows), TOLERANCES["bf16"])


@pytest.mark.parametrize("placement", ["device_map", "offload"])
def test_modules_that_are_trained_whole(small, tmp_path, monkeypatch, placement):
    whole = ["embed_tokens", "lm_head", "norm", "input_layernorm"]
    adapter = moved_adapter(tmp_path / "adapter", small.model, modules_to_save=whole)
    edit_plans(monkeypatch, OFF_THE_CARD)
    keys = {"dtype": "bf16" if placement == "offload" else "fp32", "offload_dir": tmp_path} | PLACEMENTS[placement]
    ours = our_step(small.model, adapter, small.rows, tmp_path / "out", **keys)
    assert_same_step(ours, peft_step(small.model, adapter, small.rows), TOLERANCES[keys["dtype"]])


def test_a_step_that_runs_out_of_memory_is_taken_again_with_the_same_gradients(step, small, monkeypatch, said):
    forward = Network.forward
    batches = []

    def greedy_forward(network, batch):
        if batch.dropout_seed and batch.dropout_seed[0] == 42:  # the run's, not the planner's or the self-check's
            batches.append(batch)
            if len(batches) == 2:  # the first has left its gradients by now
                torch.empty(100 * GB, dtype=torch.uint8, device="cuda")
        return forward(network, batch)

    monkeypatch.setattr(Network, "forward", greedy_forward)
    assert_same_step(step(micro_batch_tokens=22), small.expected)
    assert "ran out of memory, and is taken again" in said.text


def test_where_pinning_is_refused_the_run_says_so_and_goes_on(step, small, monkeypatch, warned):
    empty_pinned_cache()
    pinned = counts.pinned
    monkeypatch.setenv("STANDIN_NO_PINNING", "1")
    monkeypatch.setattr(pinning, "_refused_bytes", float("inf"))  # and so it is restored afterwards
    edit_plans(monkeypatch, OFF_THE_CARD)
    assert_same_step(step(strategy="offload", micro_batch_tokens=21), small.expected)
    assert len([warning for warning in warned() if "goes on unpinned" in warning]) == 1
    assert counts.pinned - pinned < 1024
