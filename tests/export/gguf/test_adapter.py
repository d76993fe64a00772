"""The GGUF file, read back by the gguf package, against PEFT. scripts/check_export.py runs it in llama.cpp."""

import json

import gguf
import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoConfig

from loratune import InputError
from loratune.config import make_config
from loratune.export.gguf.adapter import convert_adapter
from loratune.export.gguf.families import FAMILIES
from loratune.model.spec import ModelSpec
from tests.reference import moved_adapter, plain_model

SIZES = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)


def spec_of(model_config):
    return ModelSpec(make_config({"model": "base"}), model_config)


def adapter_on(folder, modules, rows=64, **settings):
    """An adapter of rank 1, whose A counts its columns and whose B counts its rows."""
    tensors = {}
    for module in modules:
        tensors[f"base_model.model.{module}.lora_A.weight"] = torch.arange(rows).float()[None]
        tensors[f"base_model.model.{module}.lora_B.weight"] = torch.arange(rows).float()[:, None]
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 2} | settings))
    return folder


def attention_scores(query_weight, key_weight, pairs):
    """For 4 heads of 16 features and 2 key heads, with RoPE on the features that `pairs` puts together."""
    hidden = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    angles = torch.arange(5.0)[:, None, None] * 0.7 ** torch.arange(8.0)

    def rotated(weight):
        heads = (hidden @ weight.T).view(5, -1, 16)
        return torch.complex(*pairs(heads)) * torch.exp(1j * angles)

    keys = rotated(key_weight).repeat_interleave(2, dim=1)
    return torch.einsum("qhf,khf->hqk", rotated(query_weight), keys.conj()).real


@pytest.mark.parametrize("use_rslora", [False, True])
def test_the_file_holds_pefts_change_to_each_weight(tiny, tmp_path, use_rslora):
    folder = moved_adapter(tmp_path / "adapter", tiny.model, use_rslora=use_rslora)
    convert_adapter(spec_of(AutoConfig.from_pretrained(tiny.model)), tmp_path / "adapter").write(tmp_path / "a.gguf")
    file = gguf.GGUFReader(tmp_path / "a.gguf")
    stated = [file.fields[key].contents() for key in ("general.type", "general.architecture", "adapter.type")]
    assert stated == ["adapter", "llama", "lora"]

    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in file.tensors}
    scale = file.fields["adapter.lora.alpha"].contents() / 4
    ours = {
        name.removesuffix(".weight.lora_a"): scale * tensors[name.replace("lora_a", "lora_b")] @ a
        for name, a in tensors.items()
        if name.endswith("lora_a")
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4)
    modules = PeftModel.from_pretrained(plain_model(tiny.model), folder).base_model.model.named_modules()
    pefts = {names.get_name(name): each.get_delta_weight("default") for name, each in modules if hasattr(each, "r")}
    assert set(ours) == set(pefts) and len(ours) == 28
    for name in ours:
        if not name.endswith(("attn_q", "attn_k")):
            torch.testing.assert_close(ours[name], pefts[name])

    # llama.cpp rotates neighbouring features, and transformers the two halves of a head.
    theirs = attention_scores(pefts["blk.3.attn_q"], pefts["blk.3.attn_k"], lambda x: (x[..., :8], x[..., 8:]))
    served = attention_scores(ours["blk.3.attn_q"], ours["blk.3.attn_k"], lambda x: (x[..., ::2], x[..., 1::2]))
    torch.testing.assert_close(served, theirs)


@pytest.mark.parametrize(
    ("model_type", "module", "name"),
    [
        ("qwen2", "model.layers.1.self_attn.q_proj", "blk.1.attn_q"),
        ("gemma3", "model.language_model.layers.1.self_attn.k_proj", "blk.1.attn_k"),
        ("gemma3", "language_model.model.layers.1.self_attn.k_proj", "blk.1.attn_k"),
        ("phi3", "model.layers.0.mlp.gate_up_proj", "blk.0.ffn_up"),
        ("llama", "lm_head", "output"),
    ],
)
def test_other_weights_keep_their_order_under_any_class(tmp_path, model_type, module, name):
    adapter = convert_adapter(spec_of(AutoConfig.for_model(model_type)), adapter_on(tmp_path, [module]))
    assert adapter.tensors[f"{name}.weight.lora_b"].flatten().tolist() == list(range(64))


def test_linear_attentions_value_heads_are_dealt_out_in_turn(tmp_path):
    heads = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=1, linear_value_head_dim=2)
    spec = spec_of(AutoConfig.for_model("qwen3_5_text", **heads))

    def order(module, rows, tensor):
        adapter = convert_adapter(spec, adapter_on(tmp_path, [f"model.layers.0.linear_attn.{module}"], rows))
        return adapter.tensors[f"blk.0.{tensor}"].flatten().tolist()

    assert order("in_proj_a", 4, "ssm_alpha.weight.lora_b") == [0, 2, 1, 3]
    assert order("out_proj", 8, "ssm_out.weight.lora_a") == [0, 1, 4, 5, 2, 3, 6, 7]
    assert order("in_proj_qkv", 12, "attn_qkv.weight.lora_b") == [0, 1, 2, 3, 4, 5, 8, 9, 6, 7, 10, 11]


def test_architectures_are_llama_cpps():
    assert {family.architecture for family in FAMILIES.values()} <= set(gguf.MODEL_ARCH_NAMES.values())


@pytest.mark.parametrize(
    ("model_type", "module", "settings", "message"),
    [
        ("llama", "model.layers.0.mlp.up_proj", {"use_dora": True}, "DoRA.*loratune merge"),
        ("llama", "model.layers.0.mlp.up_proj", {"trainable_token_indices": [5]}, "new tokens.*loratune merge"),
        ("llama", "model.layers.0.mlp.up_proj", {"alpha_pattern": {"up_proj": 3}}, "alpha_pattern.*with PEFT"),
        ("llama", "model.layers.0.mlp.up_proj", {"init_lora_weights": "pissa_niter_4"}, "pissa.*with PEFT"),
        ("gpt2", "transformer.h.0.attn.c_attn", {}, "of type gpt2.*loratune merge"),
        ("gemma", "lm_head", {}, "tied.*loratune merge"),
        ("mixtral", "model.layers.0.mlp.experts", {}, "mlp.experts.*loratune merge"),
        ("llama", "model.vision_tower.layers.0.self_attn.q_proj", {}, "vision_tower.*loratune merge"),
        ("llama", "model.layers.0.self_attn.k_proj", {}, "does not fit.*k_proj"),
        ("llama", "model.layers.2.mlp.up_proj", {}, "does not fit.*layers.2"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, model_type, module, settings, message):
    spec = spec_of(AutoConfig.for_model(model_type, **SIZES))
    with pytest.raises(InputError, match=message):
        convert_adapter(spec, adapter_on(tmp_path, [module], **settings))
