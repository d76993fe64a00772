"""The self-check turns off what is inexact, and only that. Faults are planted in our own code to see that it looks."""

import subprocess
import sys
from dataclasses import replace

import peft
import pytest
import torch
from transformers import AutoConfig

from loratune.config import Config
from loratune.errors import InputError
from loratune.kernels.logprobs import LogitTransform
from loratune.model import fusions, modules, network, packing
from loratune.model.decoding.attention_cache import AttentionCache
from loratune.model.spec import ModelSpec, Shortcuts
from loratune.selfcheck import shortcuts as selfcheck
from loratune.selfcheck import tiny_model as tiny
from loratune.selfcheck.shortcuts import check_architecture


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LORATUNE_CACHE", str(tmp_path))


def spec(kind="llama", keys=None, **changes):
    return ModelSpec(Config(model="some/model", **keys or {}), AutoConfig.for_model(kind, **changes))


def turned_off(spec):
    shortcuts, notes = check_architecture(spec)
    off = [name for name, value in vars(shortcuts).items() if value is False]
    assert len(notes) == len(off)
    return off


def test_a_full_size_config_keeps_every_shortcut_and_the_generator_is_untouched():
    state = torch.get_rng_state()
    with torch.no_grad():
        assert check_architecture(replace(spec(), storage_dtype="bf16")) == (Shortcuts(), [])
    assert torch.equal(state, torch.get_rng_state())


def test_the_tiny_model_has_each_kind_of_layer_and_short_windows():
    config, model = tiny.build_tiny_model(AutoConfig.for_model("gemma3_text"))
    assert set(config.layer_types) == {"sliding_attention", "full_attention"}
    assert config.sliding_window <= 8 and config.num_hidden_layers < 10 and model.num_parameters() < 5e6


@pytest.mark.parametrize("kind, lost", [("mistral", {"window": None}), ("gemma2", {"softcap": None})])
def test_attention_that_loses_a_window_or_a_cap_costs_packing(monkeypatch, kind, lost):
    attention = packing.Attention
    monkeypatch.setattr(packing, "Attention", lambda *args: replace(attention(*args), **lost))
    assert turned_off(spec(kind)) == ["packing"]


def test_a_cache_that_loses_its_window_costs_decoding(monkeypatch):
    monkeypatch.setattr(AttentionCache, "_visible", lambda self, tokens, later_tokens: tokens)
    assert turned_off(spec("mistral")) == ["decoding"]


@pytest.mark.parametrize("kind", ["gemma2", "cohere"])
def test_a_lost_logit_cap_or_scale_costs_the_chunked_loss(monkeypatch, kind):
    monkeypatch.setattr(network, "logit_transform", lambda _: LogitTransform())
    assert turned_off(spec(kind)) == ["chunked_loss"]


def test_skipping_rows_that_a_later_layer_reads_costs_fused_ops(monkeypatch):
    monkeypatch.setattr(network, "fuse", lambda model, _: fusions.fuse(model, model.model.layers[-2]))
    assert turned_off(spec()) == ["fused_ops"]


def test_state_passed_between_layers_costs_replay():
    assert "replay" in turned_off(spec("zaya"))


def test_layers_that_return_tuples_are_replayed():
    shortcuts, _ = check_architecture(spec("bloom"))
    assert shortcuts.replay and shortcuts.layer_tuple == 2


def test_a_model_that_is_inexact_with_no_shortcuts_is_refused(monkeypatch):
    forward = modules.FrozenEmbedding.forward
    monkeypatch.setattr(modules.FrozenEmbedding, "forward", lambda self, ids: forward(self, ids) * 1.1)
    with pytest.raises(InputError, match="cannot train some/model exactly.*plain PEFT"):
        check_architecture(spec())


def test_targets_that_no_gradient_reaches_are_refused():
    with pytest.raises(InputError, match="No gradient reaches"):  # Mamba reads this layer's weight and never calls it
        check_architecture(spec("mamba", keys={"target_modules": ["dt_proj"]}))


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(InputError, match="some/model is not causal"):
        check_architecture(spec("bert-generation"))


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_type="dynamic", factor=2.0),
        dict(rope_type="longrope", short_factor=[1.0] * 64, long_factor=[4.0] * 64, factor=2.0)
        | dict(original_max_position_embeddings=512),
    ],
)
def test_rope_that_depends_on_length_costs_batches_past_its_threshold(rope):
    limit = 512 if rope["rope_type"] == "dynamic" else 1024
    changes = dict(max_position_embeddings=limit, rope_parameters=rope | {"rope_theta": 1e4})
    assert turned_off(spec(keys={"max_length": 512}, **changes)) == []
    assert turned_off(spec(keys={"max_length": 513}, **changes)) == ["packing", "padding"]


def test_with_no_tiny_model_there_are_no_shortcuts_and_nothing_is_cached(monkeypatch, tmp_path):
    monkeypatch.setattr(tiny, "_MOST_PARAMETERS", 10)
    shortcuts, (note,) = check_architecture(spec())
    assert not any(vars(shortcuts).values()) and "nothing was compared" in note
    assert not list(tmp_path.rglob("*.json"))


def test_the_cache_is_keyed_by_architecture_and_settings_and_survives_damage(monkeypatch, tmp_path):
    examined = []
    monkeypatch.setattr(selfcheck, "_examine", lambda own, _: (examined.append(own), (Shortcuts(), []))[1])
    check_architecture(spec())
    check_architecture(spec(keys={"lora_r": 64}, name_or_path="elsewhere"))
    assert len(examined) == 1
    next(tmp_path.rglob("*.json")).write_text('{"shortcuts"')
    for other in spec(), spec(attention_bias=True), spec(keys={"use_dora": True}):
        check_architecture(other)
    assert len(examined) == 4


def test_a_cache_hit_does_not_import_peft():
    check_architecture(spec())
    script = """
import sys
from transformers import AutoConfig
from loratune.config import Config
from loratune.model.spec import ModelSpec, Shortcuts
from loratune.selfcheck.shortcuts import check_architecture
assert check_architecture(ModelSpec(Config(model="other"), AutoConfig.for_model("llama"))) == (Shortcuts(), [])
assert "peft" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_adapters_that_peft_would_not_load_are_named(monkeypatch):
    load = peft.set_peft_model_state_dict

    def lossy(model, tensors):
        return load(model, {key: value for key, value in tensors.items() if "o_proj" not in key})

    monkeypatch.setattr(peft, "set_peft_model_state_dict", lossy)
    shortcuts, (note,) = check_architecture(spec())
    assert shortcuts == Shortcuts() and "does not load this architecture's adapters on o_proj." in note
