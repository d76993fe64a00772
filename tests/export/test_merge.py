"""Merged models against PEFT's own adapters on plain transformers."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from loratune import FineTuner
from loratune.config import make_config
from loratune.errors import InputError, RunError
from loratune.export import merge as merging
from loratune.export import merged_weights, shard_writer
from loratune.model.spec import ModelSpec
from loratune.weights.shards import SAFETENSORS_DTYPES, index_shards
from tests.data.conftest import byte_tokenizer
from tests.reference import refuses_old_bin_files

VOCABULARY = 258
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SIZES = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, vocab_size=VOCABULARY)
KINDS = {
    "llama": dict(num_key_value_heads=2),
    "mixtral": dict(num_key_value_heads=2, num_local_experts=4),
    "gpt2": dict(),
    "phi": dict(),  # its head has a bias
    "hrm_text": dict(head_dim=16),  # its checkpoint fuses projections that its modules keep apart
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(merged_weights, "_CHUNK_ELEMENTS", 64 * 37)
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 150_000)


def save_base(folder, kind="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    sizes = {key: value for key, value in SIZES.items() if kind != "gpt2" or key != "intermediate_size"}
    config = AutoConfig.for_model(kind, **sizes, **KINDS[kind], bos_token_id=1, eos_token_id=2, **changes)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder / "base", max_shard_size="200KB")


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def save_adapter(folder, new_ids=(), model=None, **options):
    """Returns base plus adapter."""
    model = model or load(folder / "base")
    if new_ids:
        model.resize_token_embeddings(max(VOCABULARY, max(new_ids) + 1), mean_resizing=False)
        tables = ["model.embed_tokens"] + ["lm_head"] * (not model.config.tie_word_embeddings)
        options["trainable_token_indices"] = dict.fromkeys(tables, list(new_ids))
        if model.lm_head.bias is not None:
            model.lm_head.bias.data[VOCABULARY:] = 0
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=12, **{"target_modules": "all-linear", **options}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "run", save_embedding_layers=False)
    return model.eval()


def merge(folder, out="merged", new_ids=(), tokenizer=None, **keys):
    config = make_config({"model": folder / "base", **keys})
    spec = ModelSpec(config, AutoConfig.from_pretrained(config.model), new_token_ids=new_ids)
    return merging.merge(spec, folder / "run", folder / out, tokenizer)


@torch.no_grad()
def logits(model, new_ids=()):
    return model(input_ids=torch.tensor([[*range(3, 250, 9), *new_ids, 5]]), use_cache=False).logits


def tensors(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


CASES = {
    "lora": ("llama", {}, {}),
    "rslora": ("llama", {}, {"use_rslora": True}),
    "dora": ("llama", {}, {"use_dora": True}),
    "new tokens": ("llama", {}, {"new_ids": (100, 258, 259)}),
    "new tokens, tied": ("llama", {"tie_word_embeddings": True}, {"new_ids": (258, 259)}),
    "new tokens, head with a bias": ("phi", {}, {"new_ids": (258, 259)}),
    "experts": ("mixtral", {}, {"target_modules": ATTENTION}),
    "transposed": ("gpt2", {}, {"use_dora": True, "fan_in_fan_out": True}),
    "tied head adapted": ("llama", {"tie_word_embeddings": True}, {"target_modules": ["q_proj", "lm_head"]}),
    "embedding adapted": ("llama", {}, {"target_modules": ["q_proj", "embed_tokens"]}),
    "tied embedding adapted": ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
    "fused in the checkpoint": ("hrm_text", {}, {"target_modules": ["q_proj", "v_proj", "up_proj"]}),
}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("case", CASES)
def test_merged_logits_are_those_of_base_plus_adapter(tmp_path, case):
    kind, changes, options = CASES[case]
    new_ids = options.get("new_ids", ())
    save_base(tmp_path, kind, **changes)
    tuned = save_adapter(tmp_path, **options)
    merged = merge(tmp_path, new_ids=new_ids)
    assert (logits(tuned)[..., :VOCABULARY] - logits(load(tmp_path / "base"))).abs().max() > 0.05
    error = (logits(load(merged), new_ids) - logits(tuned, new_ids)).abs().max().item()
    print(f"{case}: {error:.1e}")
    assert error < 1e-4
    assert tensors(merged).keys() - tensors(tmp_path / "base").keys() == (
        {"lm_head.weight"} if "tied" in case and "adapted" in case else set()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dtype_and_untouched_weights_are_the_originals_even_after_quantized_training(tmp_path, dtype, said):
    save_base(tmp_path, dtype=dtype, tie_word_embeddings=True)
    tuned = save_adapter(tmp_path, model=load(tmp_path / "base", dtype=torch.float32), target_modules=["q_proj"])
    merged, base = tensors(merge(tmp_path, quantization="nf4")), tensors(tmp_path / "base")
    exact = tuned.merge_and_unload().state_dict()
    assert merged.keys() == base.keys() and "original weights" in said.text
    for name, tensor in merged.items():
        assert tensor.dtype == dtype and torch.equal(tensor, base[name]) == ("q_proj" not in name)
        torch.testing.assert_close(tensor, exact[name].to(dtype))


@pytest.mark.parametrize(
    "zipped", [True] if refuses_old_bin_files() else [True, False]
)  # test_parity.py has the refusal
def test_a_bin_checkpoint_that_stores_both_tied_weights(tmp_path, zipped):
    save_base(tmp_path, tie_word_embeddings=True)
    state = load(tmp_path / "base").state_dict()
    torch.save(state, tmp_path / "base/pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    tuned = save_adapter(tmp_path, (258,))
    for path in (tmp_path / "base").glob("model*"):
        path.unlink()
    merged = load(merge(tmp_path, new_ids=(258,)))
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    assert (logits(merged, (258,)) - logits(tuned, (258,))).abs().max() < 1e-4


@pytest.mark.parametrize("bits", [{"load_in_8bit": True}, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}])
def test_a_quantized_checkpoint_is_dequantized_and_says_so(tmp_path, bits, said):
    save_base(tmp_path)
    quantized = load(tmp_path / "base", quantization_config=BitsAndBytesConfig(**bits), device_map="cpu")
    quantized.save_pretrained(tmp_path / "quantized")
    shutil.rmtree(tmp_path / "base")
    (tmp_path / "quantized").rename(tmp_path / "base")
    tuned = save_adapter(tmp_path, model=quantized.dequantize(torch.float32))
    merged = merge(tmp_path)
    assert "dequantized" in said.text and "quantization_config" not in (merged / "config.json").read_text()
    assert (logits(load(merged)) - logits(tuned)).abs().max() < 1e-4


def test_a_trained_run_merges_to_what_peft_loads(tmp_path):
    save_base(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path / "base")
    keys = dict(use_dora=True, new_tokens=["<new>"], dtype="fp32", max_steps=2, learning_rate=0.01, sample_replies=0)
    FineTuner(tmp_path / "base", output_dir=tmp_path / "run", **keys).train(
        [{"prompt": "<new>?", "completion": "<new>"}]
    )
    merged, base = FineTuner.load(tmp_path / "run").merge(tmp_path / "merged"), load(tmp_path / "base")
    before = logits(base)
    base.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    tuned = PeftModel.from_pretrained(base, tmp_path / "run")
    assert (logits(tuned)[..., :VOCABULARY] - before).abs().max() > 0.05
    assert (logits(load(merged), (258,)) - logits(tuned, (258,))).abs().max() < 1e-4
    assert AutoTokenizer.from_pretrained(merged).encode("<new>") == [258]


@pytest.fixture
def trained(tmp_path):
    save_base(tmp_path)
    save_adapter(tmp_path)
    return tmp_path


def test_tokenizer_template_and_generation_config_are_kept(trained):
    GenerationConfig(do_sample=True, temperature=0.6, eos_token_id=2).save_pretrained(trained / "base")
    (trained / "base/LICENSE").write_text("terms")
    tokenizer = byte_tokenizer()
    merged = merge(trained, tokenizer=tokenizer)
    settings = GenerationConfig.from_pretrained(merged)
    assert (settings.temperature, settings.eos_token_id) == (0.6, [tokenizer.eos_token_id, 2])
    assert AutoTokenizer.from_pretrained(merged).chat_template == tokenizer.chat_template
    assert (merged / "LICENSE").read_text() == "terms"
    index = json.loads((merged / "model.safetensors.index.json").read_text())["weight_map"]
    assert index == {name: each.path.name for name, each in index_shards([*merged.glob("*.safetensors")]).items()}


def test_tensors_of_every_dtype_are_copied(trained):
    extras = {f"extra.{code}": torch.arange(6).view(2, 3).to(dtype) for code, dtype in SAFETENSORS_DTYPES.items()}
    shard = next(trained.glob("base/*.safetensors"))
    save_file({key: value.clone() for key, value in load_file(shard).items()} | extras, shard, {"format": "pt"})
    merged = tensors(merge(trained))
    assert merged["extra.U8"].dtype == torch.uint8
    torch.testing.assert_close({key: merged[key] for key in extras}, extras, rtol=0, atol=0)


@pytest.fixture
def published(trained):
    """With a tokenizer as transformers 4 saved it. Returns those files' bytes."""
    byte_tokenizer().save_pretrained(trained / "files")
    template = (trained / "files/chat_template.jinja").read_text()
    (trained / "files/chat_template.jinja").unlink()
    settings = json.loads((trained / "files/tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, "added_tokens_decoder": {}}
    (trained / "files/tokenizer_config.json").write_text(json.dumps(settings))
    (trained / "files/special_tokens_map.json").write_text("{}")
    (trained / "files/tokenizer.model").write_bytes(b"pieces")
    shutil.copytree(trained / "files", trained / "base", dirs_exist_ok=True)
    return {path.name: path.read_bytes() for path in (trained / "files").iterdir()}


def changed_files(published, merged):
    return {
        name
        for name, content in published.items()
        if not (merged / name).exists() or (merged / name).read_bytes() != content
    }


def test_unchanged_tokenizer_files_are_the_originals(trained, published):
    merged = merge(trained, tokenizer=AutoTokenizer.from_pretrained(trained / "base"))
    assert changed_files(published, merged) == set() and not (merged / "chat_template.jinja").exists()


def test_another_template_changes_only_the_template(trained, published):
    tokenizer = AutoTokenizer.from_pretrained(trained / "base")
    tokenizer.chat_template = "{# ours #}" + tokenizer.chat_template
    merged = merge(trained, tokenizer=tokenizer)
    assert changed_files(published, merged) == {"tokenizer_config.json"}
    expected = json.loads(published["tokenizer_config.json"]) | {"chat_template": tokenizer.chat_template}
    assert json.loads((merged / "tokenizer_config.json").read_text()) == expected
    assert AutoTokenizer.from_pretrained(merged).chat_template == tokenizer.chat_template


def test_new_tokens_are_added_to_the_original_files(trained, published):
    tokenizer = AutoTokenizer.from_pretrained(trained / "base")
    tokenizer.add_tokens(["<new>"])
    save_adapter(trained, (258,))
    merged = merge(trained, new_ids=(258,), tokenizer=tokenizer)
    assert AutoTokenizer.from_pretrained(merged).encode("a<new>b") == tokenizer.encode("a<new>b")
    settings = json.loads((merged / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["added_tokens_decoder"]["258"]["content"] == "<new>"
    assert not (merged / "tokenizer.model").exists()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("base", "never overwrites"),
        ("link", "never overwrites"),
        ("run", "not an empty"),
        ("base/config.json/x", "a file"),
    ],
)
def test_nothing_is_overwritten(trained, out, message):
    (trained / "link").symlink_to(trained / "base")
    with pytest.raises(InputError, match=message):
        merge(trained, out)


def test_disk_space_is_checked_first(trained, monkeypatch):
    monkeypatch.setattr(merging, "free_disk_bytes", lambda path: 1000)
    with pytest.raises(InputError, match="1000 B free"):
        merge(trained)
    assert sorted(path.name for path in trained.iterdir()) == ["base", "run"]


def test_a_failed_write_leaves_nothing(trained, monkeypatch):
    def full(tensor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shard_writer, "raw_bytes", full)
    with pytest.raises(RunError, match="No space left"):
        merge(trained)
    assert sorted(path.name for path in trained.iterdir()) == ["base", "run"]


def test_an_adapter_for_another_model_is_refused(trained):
    shutil.rmtree(trained / "base")
    save_base(trained, head_dim=8)
    with pytest.raises(InputError, match="does not fit"):
        merge(trained)
