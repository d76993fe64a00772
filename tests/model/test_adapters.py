"""Adapters as people bring them: from PEFT, from an earlier run, and under other names."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from sweep_models import declared_model, examine, moved_network, plain_network, save_tiny, streaming
from transformers import AutoTokenizer

from loratune import FineTuner, InputError
from loratune.config import Config
from loratune.model.adapters import (
    adopt_adapter_settings,
    check_saved_tables,
    initialize,
    load_adapter,
    named_adapters,
    save_adapter,
)
from loratune.weights import source
from loratune.weights.checkpoint import Weights
from tests import reference
from tests.data.conftest import byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
QUICK = dict(dtype="fp32", sample_replies=0, learning_rate=1e-2)


@pytest.fixture(autouse=True)
def estimated_memory():
    with streaming():
        yield


def with_settings(adapter, folder, **changes):
    path = shutil.copytree(adapter, folder / "edited") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(path.parent)


def rename_keys(path, old, new):
    save_file({key.replace(old, new): value.clone() for key, value in load_file(path).items()}, path)


@pytest.mark.parametrize("method", ["pissa", "pissa_niter_4", "OLoRA", "corda", "loftq", "lora_ga", "unheard_of"])
def test_an_initialization_that_changed_the_base_is_refused(tiny, tmp_path, method):
    adapter = with_settings(tiny.adapter, tmp_path, init_lora_weights=method)
    with pytest.raises(InputError, match=f"initialized with {method}, which changes the base.*Merge it"):
        FineTuner(tiny.model, adapter=adapter).plan()


@pytest.mark.parametrize("method", [False, "gaussian", "orthogonal", "mica", "nora"])
def test_an_initialization_that_peft_shows_to_keep_the_base_is_taken(tiny, tmp_path, method):
    model = reference.plain_model(tiny.model)
    weight = model.model.layers[0].self_attn.q_proj.weight
    before = weight.clone()
    adapted = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=method))
    adapted.save_pretrained(tmp_path)
    assert torch.equal(weight, before)
    assert adopt_adapter_settings(Config(model=tiny.model, adapter=str(tmp_path))).lora_r == 4


def adapter_on_tables(folder, model):
    """As PEFT saves it by default, with a copy of each table."""
    targets = ["embed_tokens", "q_proj", "lm_head"]
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=targets))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    assert "base_model.model.lm_head.base_layer.weight" in load_file(folder / "adapter_model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("strategy", "changes"), [("single", {}), ("offload", {"model_type": "gemma", "head_dim": 16})]
)
def test_an_adapter_on_the_embedding_and_the_head_trains_as_in_peft(tmp_path, strategy, changes):
    model = reference.tiny_model(tmp_path / "model", **changes)  # Gemma's tables are tied, and its embedding scales
    adapter = adapter_on_tables(tmp_path / "adapter", reference.plain_model(model))
    rows = reference.token_rows()
    ours = reference.our_step(model, adapter, rows, tmp_path / "out", strategy=strategy, micro_batch_tokens=96)
    reference.assert_same_step(ours, reference.peft_step(model, adapter, rows))
    loss = FineTuner.load(tmp_path / "out").evaluate(rows)["eval_loss"]
    assert reference.peft_step(model, str(tmp_path / "out"), rows)[0] == pytest.approx(loss, rel=1e-5)


def test_a_fresh_adapter_on_the_embedding_changes_nothing_and_can_learn(tiny):
    network = plain_network(tiny.model, target_modules=["embed_tokens"])
    weights = Weights([Path(tiny.model, "model.safetensors")], network.layout)
    weights.load_small(network.rest, torch.device("cpu"))
    initialize(network, weights)
    a, b = named_adapters(network).values()
    assert not a.any() and b.std().item() == pytest.approx(1, abs=0.1)


def test_a_saved_table_must_be_the_models_own_in_some_precision(tiny, tmp_path):
    _, weights = moved_network(tiny.model)
    check_saved_tables(weights, adapter_on_tables(tmp_path / "rounded", reference.plain_model(tiny.model).bfloat16()))

    trained = reference.plain_model(tiny.model)
    trained.lm_head.weight.data[300] += 0.1
    resized = reference.plain_model(tiny.model)
    resized.resize_token_embeddings(reference.VOCAB + 1, mean_resizing=False)
    for name, model in {"trained": trained, "resized": resized}.items():
        with pytest.raises(InputError, match="holds its own .*weight, which differs from the model's"):
            check_saved_tables(weights, adapter_on_tables(tmp_path / name, model))


def test_a_table_that_differs_is_refused_before_training(tiny, tmp_path):
    other = reference.plain_model(tiny.model)
    other.model.embed_tokens.weight.data *= 2
    adapter = adapter_on_tables(tmp_path / "adapter", other)
    with pytest.raises(InputError, match="holds its own model.embed_tokens.weight"):
        FineTuner(tiny.model, adapter=adapter, output_dir=tmp_path / "out", **QUICK).train(tiny.rows)


def test_an_earlier_run_hands_on_its_template_and_new_tokens(tmp_path, monkeypatch):
    model = reference.tiny_model(tmp_path / "model")
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(model)
    template = tmp_path / "own.jinja"
    template.write_text("Own start. " + tokenizer.chat_template)
    rows = [{"prompt": "<b>?", "completion": "<a><b>"}]
    first = FineTuner(
        model, output_dir=tmp_path / "first", chat_template=str(template), new_tokens=["<b>", "<a>"], **QUICK
    )
    first.train(rows)
    expected = first.evaluate(rows)["eval_loss"]
    template.unlink()

    starts = {"second": ("first", []), "third": ("first/checkpoints/step-1", ["<c>", "<a>"])}
    for name, (start, more) in starts.items():
        losses = []
        tuner = FineTuner(model, adapter=tmp_path / start, output_dir=tmp_path / name, new_tokens=more, **QUICK)
        tuner.train(rows, on_step=lambda metrics, losses=losses: losses.append(metrics["loss"]))
        saved = AutoTokenizer.from_pretrained(tmp_path / name)
        assert losses[0] == pytest.approx(expected, rel=1e-5)
        assert saved.chat_template.startswith("Own start. ")
        assert saved.convert_tokens_to_ids(["<b>", "<a>"]) == [258, 259]
    assert saved.convert_tokens_to_ids("<c>") == 260

    # A run that began on the model's own template, as the first release's did, goes on with it.
    keys = dict(adapter=tmp_path / "first", output_dir=tmp_path / "begun", **QUICK)
    with monkeypatch.context() as patch:
        patch.setattr("loratune.operations.preparation.adopt_template", lambda config, _: config)
        FineTuner(model, max_steps=1, **keys).train(rows)
    steps = []
    FineTuner(model, max_steps=2, **keys).train(rows, on_step=lambda metrics: steps.append(metrics["step"]))
    assert steps == [2]


@pytest.mark.parametrize("kind", ["qwen3_5", "llama4", "laguna", "idefics3"])
def test_the_saved_adapter_takes_effect_on_the_declared_class(kind, tmp_path):
    if kind == "idefics3" and version("transformers").startswith("5.17."):
        pytest.skip("that version's default config pads with a token beyond its vocabulary")
    result = examine(kind, tmp_path, adapters_only=True)
    assert result["status"] == "loads", result
    assert result["renamed"] == []


@pytest.mark.parametrize(
    ("kind", "saved", "other"),
    [
        ("gemma3", "model.model.language_model.", "model.language_model.model."),
        ("gemma3", "model.model.language_model.", "model.model."),
        ("nemotron_h", "model.backbone.", "model.model."),  # saved under the checkpoint's name, and then the module's
    ],
)
def test_an_adapter_under_other_module_names_loads(tmp_path, kind, saved, other):
    model = save_tiny(kind, tmp_path / "model")
    network, _ = moved_network(model)
    save_adapter(network, tmp_path)
    expected = named_adapters(network)
    saved_keys = load_file(tmp_path / "adapter_model.safetensors").keys()
    rename_keys(tmp_path / "adapter_model.safetensors", f"base_model.{saved}", f"base_model.{other}")
    assert not saved_keys & load_file(tmp_path / "adapter_model.safetensors").keys()

    targets = adopt_adapter_settings(Config(model=model, adapter=str(tmp_path))).target_modules
    assert named_adapters(plain_network(model, target_modules=targets)).keys() == expected.keys()
    fresh, _ = moved_network(model)
    load_adapter(fresh, str(tmp_path))
    torch.testing.assert_close(named_adapters(fresh), expected)


def test_a_run_on_the_text_only_class_resumes_and_merges_on_the_declared_one(tmp_path, monkeypatch):
    model = save_tiny("llama4", tmp_path / "model")
    rows = reference.token_rows(lengths=(9, 14), vocab=192)
    keys = QUICK | dict(lr_scheduler_type="constant", warmup_steps=0, batch_size=2)
    with monkeypatch.context() as patch:  # as the first release built it
        patch.setattr(source, "_vision_language_class", lambda kind: None)
        FineTuner(model, output_dir=tmp_path / "old", max_steps=1, **keys).train(rows)
        shutil.copytree(tmp_path / "old", tmp_path / "resumed")
        FineTuner(model, output_dir=tmp_path / "old", max_steps=2, **keys).train(rows)
    steps = []
    tuner = FineTuner(model, output_dir=tmp_path / "resumed", max_steps=2, **keys)
    tuner.train(rows, on_step=lambda metrics: steps.append(metrics["step"]))

    old = load_file(tmp_path / "old/adapter_model.safetensors")
    renamed = {key.replace("base_model.model.", "base_model.model.language_model."): old[key] for key in old}
    assert steps == [2]
    assert "AutoModelForImageTextToText.from_pretrained" in (tmp_path / "resumed/README.md").read_text()
    torch.testing.assert_close(load_file(tmp_path / "resumed/adapter_model.safetensors"), renamed, rtol=0, atol=1e-4)
    from_old = declared_model(FineTuner.load(tmp_path / "old").merge(tmp_path / "merged_old"))
    from_new = declared_model(tuner.merge(tmp_path / "merged_new"))
    torch.testing.assert_close(from_old.state_dict(), from_new.state_dict(), rtol=0, atol=1e-4)
