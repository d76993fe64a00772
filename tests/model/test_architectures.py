"""The named families, through the public interface, against plain PEFT. The sweep does the same for every type."""

import pytest
import torch
from sweep_models import examine, save_tiny
from transformers import AutoConfig, AutoTokenizer

from loratune import FineTuner
from loratune.config import Config
from loratune.model.adapters import named_adapters
from loratune.model.decoding.cache_size import token_cache_bytes
from loratune.model.network import Network
from loratune.model.spec import ModelSpec
from loratune.plan.inputs import LayerShape
from tests import reference

LLAMA3_ROPE = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
FAMILIES = {
    "llama2": ("llama", {}),
    "llama3": (
        "llama",
        dict(num_key_value_heads=8, tie_word_embeddings=True, max_position_embeddings=131072)
        | dict(rope_parameters=LLAMA3_ROPE | {"original_max_position_embeddings": 8192}),
    ),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", dict(use_sliding_window=True, max_window_layers=2)),
    "qwen3": ("qwen3", {}),
    "gemma2": ("gemma2", {}),
    "gemma3 with its vision tower": ("gemma3", {}),
    "phi3": ("phi3", dict(sliding_window=2047)),
    "granite": ("granite", dict(logits_scaling=8.0, residual_multiplier=0.22, attention_multiplier=0.015625)),
    "cohere": ("cohere", {}),
    "olmo": ("olmo", dict(clip_qkv=8.0)),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {}),
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "gpt_oss": ("gpt_oss", {}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_named_family_matches_peft_with_every_shortcut(family, tmp_path):
    kind, changes = FAMILIES[family]
    result = examine(kind, tmp_path, **changes)
    assert result["status"] == "trains", result
    assert result["off"] == []


def test_a_model_whose_sizes_differ_by_layer_is_planned():
    spec = ModelSpec(Config(model="none"), AutoConfig.for_model("gemma4_text"))
    assert LayerShape.of(Network(spec)).attention_width == 8 * 512
    assert token_cache_bytes(spec) > 0


def test_a_recurrent_model_matches_peft_packed(tmp_path):
    result = examine("mamba2", tmp_path)
    assert result["status"] == "trains", result
    assert result["off"] == []


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_frozen_experts_are_quantized_and_get_no_adapters(kind, tmp_path):
    model = save_tiny(kind, tmp_path)
    config = Config(model=model, quantization="int8", freeze_experts=True)
    network = Network(ModelSpec(config, AutoConfig.from_pretrained(model)))
    experts = [
        frozen for block in network.layer_blocks for frozen in block.frozen_weights if ".experts." in frozen.name
    ]
    assert len(experts) == 2 * len(network.layers)
    assert {frozen.format.quantization for frozen in experts} == {"int8"}
    assert all(".self_attn." in key for key in named_adapters(network))


def test_bf16_weights_with_fp32_products_match_peft(tmp_path, monkeypatch):
    monkeypatch.setattr("loratune.operations.preparation.choose_precision", lambda *_: ("fp32", "bf16"))
    model, rows = reference.tiny_model(tmp_path / "model", dtype=torch.bfloat16), reference.token_rows()
    adapter = reference.moved_adapter(tmp_path / "adapter", model)
    ours = reference.our_step(model, adapter, rows, tmp_path / "out")
    reference.assert_same_step(ours, reference.peft_step(model, adapter, rows))


def test_remote_code_of_a_known_type_is_not_run(tmp_path):
    model = reference.tiny_model(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model"})
    (tmp_path / "own.py").write_text("raise SystemExit('the remote code ran')")
    assert any("own code is not run" in note for note in FineTuner(model, max_length=64).plan().notes)


def test_real_gpt2_starts_at_transformers_loss_and_learns(tmp_path):
    model, losses = reference.real_model("openai-community/gpt2"), []
    texts = ["The quick brown fox jumps over the lazy dog.", "A step is a batch of examples, picked by the seed alone."]
    rows = [{"input_ids": ids} for ids in AutoTokenizer.from_pretrained(model)(texts)["input_ids"]]
    keys = reference.one_step_keys(rows) | {"max_steps": 2, "dtype": "fp32"}
    FineTuner(model, output_dir=tmp_path, **keys).train(rows, on_step=lambda metrics: losses.append(metrics["loss"]))
    plain, inputs = reference.plain_model(model), [torch.tensor([row["input_ids"]]) for row in rows]
    with torch.no_grad():
        total = sum(plain(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in inputs)
    expected = total / sum(ids.numel() - 1 for ids in inputs)
    print(f"first loss {losses[0]:.6f}, transformers {expected:.6f}, second loss {losses[1]:.6f}")
    assert losses[0] == pytest.approx(expected, rel=1e-5) and losses[1] < losses[0]
