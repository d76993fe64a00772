"""Each private name of a library that loratune uses. A failure here means that it has moved: mend internals.py."""

import json
from pathlib import Path

import pytest
import torch
from datasets import ClassLabel, Dataset, Features
from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from loratune.system import internals


def test_int8_mm():
    ones = torch.ones(32, 8, dtype=torch.int8)
    assert internals.int8_mm(ones, ones.T).unique().tolist() == [8]


def test_undecorated_function():
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    assert internals.undecorated_function(torch_chunk_gated_delta_rule).__code__.co_filename.endswith("qwen3_5.py")
    assert internals.undecorated_function(torch) is None


def test_softmax_backward():
    assert internals.softmax_backward(torch.tensor([4.0, 0]), torch.tensor([0.5, 0.5])).tolist() == [1, -1]


def test_storage_users():
    ones = torch.ones(2)
    users, view = internals.storage_users(ones), ones[1:]
    assert internals.storage_users(view) == users + 1


def test_empty_pinned_cache():
    # A CPU build lacks the function, and its stubs are those of every build.
    assert "def _host_emptyCache()" in (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()


def test_checkpoint_offset(tmp_path):
    torch.save({"x": torch.ones(256, dtype=torch.int8)}, tmp_path / "x.bin")
    offset = internals.checkpoint_offset(torch.load(tmp_path / "x.bin", "meta", weights_only=True)["x"])
    assert (tmp_path / "x.bin").read_bytes()[offset : offset + 256] == b"\1" * 256


def test_fake_tensors_and_dispatch_modes():
    real = torch.ones(1)
    with internals.fake_tensor_mode() as mode:
        assert internals.is_fake(torch.ones(1)) and not internals.is_fake(real)
    assert isinstance(mode, internals.dispatch_mode_class())


def test_independent_sizes():
    with internals.independent_sizes():
        assert not torch.fx.experimental._config.use_duck_shape


def test_scale_all():
    internals.scale_all(tensors := [torch.ones(1), torch.ones(2)], 3)
    assert torch.cat(tensors).tolist() == [3, 3, 3]


def test_attention_implementation():
    config = AutoConfig.for_model("llama", attn_implementation="eager")
    assert internals.attention_implementation(config) == "eager"
    internals.set_attention_implementation(config, "sdpa")
    assert internals.attention_implementation(config) == "sdpa"


def test_kept_in_fp32():
    assert hasattr(PreTrainedModel, "_keep_in_fp32_modules") and hasattr(
        PreTrainedModel, "_keep_in_fp32_modules_strict"
    )


def test_expert_gate():
    experts = MixtralExperts(AutoConfig.for_model("mixtral", hidden_size=32, intermediate_size=2))
    assert internals.expert_gate(experts)(torch.ones(1, 4)).shape == (1, 2)


def test_peft_expert_targets():
    assert set(internals.peft_expert_targets("mixtral")) == {"gate", "w1", "w2", "w3"}
    assert internals.peft_expert_targets("llama") == []


def test_config_keys():
    config = AutoConfig.for_model("llama", name_or_path="here")
    assert config.to_dict()[internals.ORIGIN_KEY] == "here"
    assert GenerationConfig.from_model_config(config).to_diff_dict()[internals.DERIVED_KEY]


def test_has_file(tmp_path):
    (tmp_path / "there").touch()
    assert [internals.has_file(str(tmp_path), name, None) for name in ("there", "absent")] == [True, False]


def test_chat_environment():
    with pytest.raises(Exception, match="on purpose"):
        internals.chat_environment().from_string("{{ raise_exception('on purpose') }}").render()


def test_datasets():
    first, second = (Dataset.from_dict({"x": [n]}, Features(x=ClassLabel(names=["a", "b"]))) for n in (0, 1))
    assert internals.dataset_fingerprint(first) != internals.dataset_fingerprint(second)
    features = json.loads(first.features.arrow_schema.metadata[b"huggingface"])["info"]["features"]
    assert features["x"][internals.FEATURE_TYPE_KEY] == "ClassLabel"
