"""The loss and every gradient of the one-process placements, against plain transformers + PEFT."""

import json

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from loratune import FineTuner, InputError
from loratune.system.sizes import GB
from tests.reference import (
    assert_same_step,
    cosine,
    our_step,
    peft_step,
    plain_model,
    refuses_old_bin_files,
    tiny_model,
)
from tests.steering import edit_plans

NO_ROOM = {"device": 0, "host": 0, "disk": 0}
TIERS = {
    "device": {},
    "host": {"layer_homes": ["host"] * 4, "input_bytes": NO_ROOM | {"host": GB}},
    "disk": {"layer_homes": ["disk"] * 4, "input_bytes": NO_ROOM, "tables_on_disk": True},
    "mixed": {"layer_homes": ["disk", "device", "host", "disk"], "input_bytes": NO_ROOM | {"device": 3e4, "host": 3e4}},
}


@pytest.fixture
def step(tiny, tmp_path):
    def step(name="out", model=tiny.model, **keys):
        return our_step(model, tiny.adapter, tiny.rows, tmp_path / name, offload_dir=tmp_path / "cache", **keys)

    return step


@pytest.mark.parametrize("tokens", [1, 64, "auto"])
def test_any_micro_batch_size(step, tiny, tokens):
    assert_same_step(step(micro_batch_tokens=tokens), tiny.expected)


def test_recomputed_layers_and_sliced_mlps(step, tiny, monkeypatch):
    edit_plans(monkeypatch, recomputed_layers=3, mlp_slice_tokens=16)
    assert_same_step(step(), tiny.expected)


@pytest.mark.parametrize(("tier", "recomputed"), [("device", 0), ("host", 4), ("disk", 4), ("disk", 0), ("mixed", 4)])
def test_offload_from_each_tier(step, tiny, monkeypatch, tier, recomputed):
    edit_plans(monkeypatch, TIERS[tier], recomputed_layers=recomputed)
    assert_same_step(step(strategy="offload", micro_batch_tokens=64), tiny.expected)


def test_dropout_is_replayed_exactly(step, tiny, monkeypatch):
    keys = {"lora_dropout": 0.3, "micro_batch_tokens": 64}
    resident = step("resident", **keys)
    assert cosine(resident, tiny.expected) < 0.99
    edit_plans(monkeypatch, TIERS["disk"], recomputed_layers=4)
    assert_same_step(step("recomputed", **keys), resident, 1e-6)
    assert_same_step(step("offload", strategy="offload", **keys), resident, 1e-6)


@pytest.mark.parametrize("quantization", ["int8", "fp8", "nf4"])
def test_quantized_placements_match_single(step, monkeypatch, quantization):
    keys = {"quantization": quantization, "micro_batch_tokens": 64}
    single = step("single", **keys)
    edit_plans(monkeypatch, TIERS["mixed"], recomputed_layers=4)
    assert_same_step(step("offload", strategy="offload", **keys), single)
    assert_same_step(step("split", strategy="device_map", devices=2, **keys), single)


@pytest.mark.parametrize("keys", [{"dtype": "bf16"}, {"dtype": "fp16"}, {"quantization": "int8"}])
def test_low_precision_keeps_the_gradient(step, tiny, keys):
    ours = step(**keys)
    assert cosine(ours, tiny.expected) > 0.995
    norms = [torch.cat([g.flatten() for g in own[1].values()]).norm().item() for own in (ours, tiny.expected)]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)


def test_fp8_keeps_most_of_the_gradient(step, tiny):
    ours = step(quantization="fp8")
    assert 0.95 < cosine(ours, tiny.expected) < 0.9999
    assert ours[0] == pytest.approx(tiny.expected[0], rel=0.01)


def with_weights(folder, weight_of):
    model = plain_model(folder)
    for name, module in model.named_modules():
        if name.endswith("proj"):
            module.weight.data = weight_of(name, module.weight.data)
    return model


def test_nf4_matches_peft_on_the_same_dequantized_weights(step, tiny, tmp_path):
    # bitsandbytes' own dequantizing wants whole blocks in a row, so it gets each weight as one row.
    model = with_weights(
        tiny.model, lambda _, w: dequantize_4bit(*quantize_4bit(w.view(1, -1), quant_type="nf4")).view(w.shape)
    )
    assert_same_step(step(quantization="nf4"), peft_step(model, tiny.adapter, tiny.rows))


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_8bit": True},
    ],
)
def test_bitsandbytes_checkpoints_load_directly(step, tiny, tmp_path, monkeypatch, settings):
    quantized = AutoModelForCausalLM.from_pretrained(
        tiny.model, quantization_config=BitsAndBytesConfig(**settings), dtype=torch.float32, device_map="cpu"
    )
    quantized.save_pretrained(tmp_path / "quantized")

    def dequantized(name, original):
        weight = quantized.get_submodule(name).weight
        if "load_in_8bit" in settings:
            return weight.data.float() * weight.SCB[:, None] / 127
        weight.quant_state.shape = torch.Size([1, original.numel()])
        return dequantize_4bit(weight.data, weight.quant_state).view(original.shape)

    expected = peft_step(with_weights(tiny.model, dequantized), tiny.adapter, tiny.rows)
    assert_same_step(step(model=tmp_path / "quantized"), expected)
    edit_plans(monkeypatch, TIERS["disk"])
    assert_same_step(step("offload", model=tmp_path / "quantized", strategy="offload"), expected)
    assert not list((tmp_path / "cache").glob("*"))
    with pytest.raises(InputError, match="quantized already .* cannot become fp8"):
        step("fp8", model=tmp_path / "quantized", quantization="fp8")


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_shards_with_layers_that_straddle_files(step, tiny, tmp_path, monkeypatch, zipped):
    model, folder = plain_model(tiny.model), tmp_path / "bin"
    model.config.save_pretrained(folder)
    state = model.state_dict()
    files = {name: f"pytorch_model-{index // 14}.bin" for index, name in enumerate(state)}
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in state.items() if files[name] == file}
        torch.save(shard, folder / file, _use_new_zipfile_serialization=zipped)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    edit_plans(monkeypatch, TIERS["disk"])
    if not zipped and refuses_old_bin_files():
        with pytest.raises(InputError, match="before torch 1.6.*safetensors"):
            step(model=folder)
    else:
        assert_same_step(step(model=folder, strategy="offload"), tiny.expected)


def test_bf16_weights_with_fp32_products(tiny, tmp_path, monkeypatch):
    from loratune.kernels.support import Support, assuming
    from loratune.plan import devices

    old_cpu = Support(bf16=False, fp16=False, int8=False, tile_elements=2**12)
    monkeypatch.setattr(devices, "cpu_support", lambda: old_cpu)
    model = tiny_model(tmp_path / "model", dtype=torch.bfloat16)
    with assuming(old_cpu):
        ours = our_step(model, tiny.adapter, tiny.rows, tmp_path / "out", dtype="auto")
    assert_same_step(ours, peft_step(model, tiny.adapter, tiny.rows))


@pytest.mark.parametrize("keys", [{}, {"strategy": "offload"}, {"strategy": "device_map", "devices": 2}])
def test_evaluation_loss_is_transformers_own(tiny, monkeypatch, tmp_path, keys):
    edit_plans(monkeypatch, TIERS["disk"])
    tuner = FineTuner(tiny.model, adapter=tiny.adapter, dtype="fp32", batch_size=3, offload_dir=tmp_path, **keys)
    assert tuner.evaluate(tiny.rows)["eval_loss"] == pytest.approx(tiny.expected[0], rel=1e-5)
