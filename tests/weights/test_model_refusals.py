"""Each model that cannot be trained is refused by name, with what to use instead."""

import json
import shutil
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from loratune import FineTuner
from loratune.errors import InputError
from tests import reference


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    return reference.tiny_model(tmp_path_factory.mktemp("intact"))


@pytest.fixture
def model(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "model")


@pytest.fixture
def refused(tmp_path):
    def check(model, message, rows=None, **keys):
        with pytest.raises(InputError, match=message):
            FineTuner(model, output_dir=tmp_path / "out", max_steps=1, **keys).train(rows or reference.token_rows())
        assert not (tmp_path / "out" / "adapter_model.safetensors").exists()

    return check


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", ["bert", "modernbert", "t5", "bart"])
def test_an_encoder(refused, tmp_path, kind):
    AutoConfig.for_model(kind).save_pretrained(tmp_path / kind)
    refused(tmp_path / kind, rf"\({kind}\) is an encoder.*Use a causal language model")


def test_a_vision_language_model_that_reads_its_prompt_both_ways(refused, tmp_path):
    AutoConfig.for_model("paligemma").save_pretrained(tmp_path / "model")
    refused(tmp_path / "model", "reads its prompt in both directions.*plain PEFT")


def test_a_vision_language_model_that_cannot_run_without_an_image(tmp_path):
    AutoConfig.for_model("kosmos-2", text_config={"layers": 2}).save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match="does not run on text alone.*pixel_values"):
        FineTuner(tmp_path / "model").plan()


def test_gguf(refused, tmp_path):
    (tmp_path / "model.Q4.gguf").write_bytes(b"GGUF")
    for name in tmp_path / "model.Q4.gguf", tmp_path:
        refused(name, "is a GGUF model.*Use the unquantized")


def test_an_adapter_as_the_model(refused, intact, tmp_path):
    adapter = reference.moved_adapter(tmp_path / "adapter", intact)
    refused(adapter, f"is an adapter, not a model. Write `model: {intact}` and `adapter: {adapter}`")


@pytest.mark.parametrize("method", ["aqlm", "hqq", "quark", "fbgemm_fp8"])
def test_a_quantization_that_is_not_read(refused, model, method):
    edit_config(model, quantization_config={"quant_method": method})
    refused(model, f"quantized with {method.upper()}.*Use the unquantized")


def test_a_token_beyond_the_embeddings(refused, intact):
    refused(intact, "320.*outside the model's vocabulary.*Tokenize with", rows=[{"input_ids": [5, 6, 320]}])


@pytest.mark.parametrize("name", ["model.layers.2.mlp.up_proj.weight", "model.norm.weight", "lm_head.weight"])
def test_a_missing_weight(refused, model, name):
    tensors = load_file(model / "model.safetensors")
    save_file({key: value.clone() for key, value in tensors.items() if key != name}, model / "model.safetensors")
    refused(model, f"lacks 1 of the model's weights, such as {name}. Download it again")


@pytest.mark.parametrize("lost", ["experts.1.w1.", "experts.3."])
def test_a_missing_expert(refused, tmp_path, lost):
    model = reference.tiny_model(tmp_path / "moe", "mixtral", num_local_experts=4)
    tensors = load_file(path := f"{model}/model.safetensors")
    save_file({key: value.clone() for key, value in tensors.items() if lost not in key}, path)
    refused(model, r"experts.*config.json belongs to these weights")


def test_weights_of_another_shape(refused, model):
    edit_config(model, intermediate_size=128)
    refused(model, r"gate_proj.*\(136, 64\).*\(128, 64\)")


def test_weights_of_a_deeper_model_are_mentioned(model, said):
    edit_config(model, num_hidden_layers=3)
    FineTuner(model, output_dir=model.parent / "out", max_steps=1, sample_replies=0).train(reference.token_rows())
    assert "9 of the checkpoint's weights, such as model.layers.3." in said.text


def test_an_adapter_for_another_shape(refused, intact, tmp_path):
    adapter = reference.moved_adapter(tmp_path / "adapter", reference.tiny_model(tmp_path / "wider", hidden_size=96))
    refused(intact, "made for another model.*Use the `model`", adapter=adapter)


def test_no_weights(refused, model):
    (model / "model.safetensors").unlink()
    refused(model, "holds no weights")


def test_a_missing_shard(refused, intact, tmp_path):
    reference.plain_model(intact).save_pretrained(tmp_path / "sharded", max_shard_size="300KB")
    (shard := sorted(tmp_path.glob("sharded/*.safetensors"))[1]).unlink()
    refused(tmp_path / "sharded", f"{shard.name} is missing. Download")


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_cut_shard(refused, model, kept):
    (path := model / "model.safetensors").write_bytes(path.read_bytes()[:kept])
    refused(model, "model.safetensors is cut short or damaged.*Download")


def test_an_lfs_pointer(refused, model):
    (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    refused(model, "is a Git LFS pointer.*git lfs pull")


def test_a_gated_model(refused, monkeypatch):
    error = GatedRepoError("403", response=mock.MagicMock())
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error))
    refused("someone/gated", "someone/gated is gated. Accept its terms.*HF_TOKEN")


def test_a_misspelt_target(refused, intact):
    refused(intact, "`v_porj` matches no linear layer.*Did you mean v_proj", target_modules=["q_proj", "v_porj"])


def test_remote_code_without_trust(refused, model):
    edit_config(
        model, model_type="homemade", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    (model / "own.py").write_text("raise SystemExit('the remote code ran')")
    refused(model, "runs its own code.*trust_remote_code: true")
