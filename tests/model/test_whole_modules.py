"""`modules_to_save`: PEFT's gradients and PEFT's files, from training to a merge."""

import copy
import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from sweep_models import streaming
from transformers import AutoTokenizer

from loratune import FineTuner, InputError
from loratune.kernels.support import Support, assuming
from tests import reference
from tests.data.conftest import byte_tokenizer
from tests.objectives.formulas import PAIRS, TOKENIZER, Models, paper_step
from tests.steering import edit_plans, lines

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")

TABLES = ["embed_tokens", "lm_head"]
# By family: changes to its config, and the modules. Token 17 is in the rows, and PEFT leaves a padding row untrained.
FAMILIES = {
    "gemma2": (
        {"head_dim": 16, "final_logit_softcapping": 2.0, "pad_token_id": 17},  # tied, with a scaled embedding
        [*TABLES, "norm", "input_layernorm", "post_feedforward_layernorm"],
    ),
    "phi": ({}, ["lm_head", "final_layernorm", "input_layernorm"]),  # each has a bias
}
QUICK = dict(dtype="fp32", sample_replies=0, learning_rate=1e-2, batch_size=8, warmup_steps=0)


@pytest.fixture(autouse=True)
def estimated_memory():
    with streaming() as specs:
        yield specs


def make_case(folder, family):
    changes, modules = FAMILIES[family]
    model = reference.tiny_model(folder / "model", family, num_hidden_layers=2, **changes)
    byte_tokenizer().save_pretrained(model)
    adapter = reference.moved_adapter(folder / "adapter", model, modules_to_save=modules)
    rows = reference.token_rows(vocab=256)
    rows[0]["input_ids"][5] = 17
    return SimpleNamespace(model=model, adapter=adapter, rows=rows, expected=reference.peft_step(model, adapter, rows))


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {family: make_case(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def plain_loss(model, rows):
    """Of a whole model's folder, in plain transformers."""
    plain = reference.plain_model(model)
    losses = []
    for row in rows:
        logits = plain(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:])
        losses.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100])
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize(
    ("family", "keys", "plan", "shortcuts"),
    [
        ("gemma2", {}, {"recomputed_layers": 2, "mlp_slice_tokens": 32}, {}),
        ("gemma2", {"strategy": "offload", "micro_batch_tokens": 96}, {}, {}),
        ("phi", {"strategy": "device_map", "devices": 2, "micro_batch_tokens": 96}, {}, {}),
        ("phi", {}, {}, {"chunked_loss": False}),
    ],
)
def test_gradients_match_peft(cases, tmp_path, monkeypatch, estimated_memory, family, keys, plan, shortcuts):
    case = cases[family]
    edit_plans(monkeypatch, {}, shortcuts, **plan)
    with assuming(Support(bf16=False, fp16=False, int8=False, tile_elements=2**12)):  # the head has two tiles
        ours = reference.our_step(case.model, case.adapter, case.rows, tmp_path, **keys)
    reference.assert_same_step(ours, case.expected)
    assert estimated_memory[0].shortcuts.fused_ops and estimated_memory[0].shortcuts.replay


def test_16_bits_and_a_quantized_base_keep_the_gradient(cases, tmp_path):
    case = cases["phi"]
    ours = reference.our_step(case.model, case.adapter, case.rows, tmp_path, dtype="bf16", quantization="int8")
    reference.assert_same_step(ours, case.expected, tolerance=0.1)


def test_a_run_starts_as_the_base_resumes_and_leaves_what_peft_and_a_merge_compute_alike(cases, tmp_path):
    case = cases["gemma2"]
    keys = QUICK | dict(modules_to_save=FAMILIES["gemma2"][1], lr_scheduler_type="constant", weight_decay=1)
    FineTuner(case.model, output_dir=tmp_path / "whole", max_steps=2, **keys).train(case.rows)
    FineTuner(case.model, output_dir=tmp_path / "out", max_steps=1, **keys).train(case.rows)
    first = load_file(tmp_path / "out/adapter_model.safetensors")
    tuner = FineTuner(case.model, output_dir=tmp_path / "out", max_steps=2, strategy="offload", **keys)
    tuner.train(case.rows)

    # Adam's first step moves each value by the learning rate. Decay would add to that, and norms have none.
    base_norm = reference.plain_model(case.model).model.norm.weight.detach()
    moved = (first["base_model.model.model.norm.weight"] - base_norm).abs()
    torch.testing.assert_close(moved, torch.full_like(moved, 1e-2), rtol=1e-2, atol=0)
    assert lines(tmp_path / "out")[0]["loss"] == pytest.approx(plain_loss(case.model, case.rows), rel=1e-5)
    assert first.keys() == load_file(Path(case.adapter, "adapter_model.safetensors")).keys()

    loss = tuner.evaluate(case.rows)["eval_loss"]
    assert reference.peft_step(case.model, str(tmp_path / "whole"), case.rows)[0] == pytest.approx(loss, rel=1e-4)
    merged = tuner.merge(tmp_path / "merged")
    assert plain_loss(merged, case.rows) == pytest.approx(loss, rel=1e-5)
    with pytest.raises(InputError, match="cannot hold the whole modules of `modules_to_save`.*loratune merge"):
        tuner.export(tmp_path / "served")

    chat = [{"role": "user", "content": "Hello"}]
    prompt = tuner.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = tuner.to_peft().generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tuner.generate(chat, max_new_tokens=6) == tuner.tokenizer.decode(reply, skip_special_tokens=True).strip()


def test_tied_tables_can_stay_one(cases, tmp_path):
    case = cases["gemma2"]
    tied = {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}
    adapter = reference.moved_adapter(tmp_path / "adapter", case.model, **copy.deepcopy(tied))  # PEFT edits the list
    ours = reference.our_step(case.model, adapter, case.rows, tmp_path / "step", strategy="offload")
    reference.assert_same_step(ours, reference.peft_step(case.model, adapter, case.rows))

    for steps in (1, 2):
        tuner = FineTuner(case.model, output_dir=tmp_path / "out", max_steps=steps, **QUICK, **tied)
        tuner.train(case.rows)
    assert not [note for note in tuner.plan().notes if "PEFT" in note or "self-check" in note]
    loss = tuner.evaluate(case.rows)["eval_loss"]
    assert reference.peft_step(case.model, str(tmp_path / "out"), case.rows)[0] == pytest.approx(loss, rel=1e-5)
    merged = tuner.merge(tmp_path / "merged")
    assert "lm_head.weight" not in load_file(merged / "model.safetensors")
    assert plain_loss(merged, case.rows) == pytest.approx(loss, rel=1e-5)


def test_an_adapter_on_a_resized_model_brings_its_tokens_and_takes_more(tmp_path):
    """The usual way with PEFT: add tokens, resize the tables, and train both whole."""
    model = reference.tiny_model(tmp_path / "model", num_hidden_layers=2, vocab_size=258, tie_word_embeddings=True)
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(model)
    tokenizer.add_tokens(["<a>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    rows = reference.token_rows(vocab=256)
    rows[0]["input_ids"][20] = rows[0]["labels"][20] = 258

    def resized(size):
        base = reference.plain_model(model)
        base.resize_token_embeddings(size, mean_resizing=False)
        return base

    adapted = get_peft_model(resized(259), LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=TABLES))
    adapted.save_pretrained(tmp_path / "adapter")
    loss = FineTuner.load(tmp_path / "adapter", dtype="fp32").evaluate(rows)["eval_loss"]
    assert loss == pytest.approx(reference.peft_step(resized(259), str(tmp_path / "adapter"), rows)[0], rel=1e-5)

    keys = dict(adapter=tmp_path / "adapter", new_tokens=["<b>"], modules_to_save=["norm"], max_steps=1)
    tuner = FineTuner(model, output_dir=tmp_path / "out", **QUICK, **keys)
    tuner.train(rows)
    settings = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert settings["modules_to_save"] == [*TABLES, "norm"] and "trainable_token_indices" not in settings
    assert AutoTokenizer.from_pretrained(tmp_path / "out").convert_tokens_to_ids(["<a>", "<b>"]) == [258, 259]
    unused_row = load_file(tmp_path / "out/adapter_model.safetensors")["base_model.model.model.embed_tokens.weight"][
        259
    ]
    torch.testing.assert_close(unused_row, reference.plain_model(model).lm_head.weight.detach().mean(0))

    loss = tuner.evaluate(rows)["eval_loss"]
    assert reference.peft_step(resized(260), str(tmp_path / "out"), rows)[0] == pytest.approx(loss, rel=1e-5)
    assert plain_loss(tuner.merge(tmp_path / "merged"), rows) == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("from_adapter", [False, True])
def test_the_reference_keeps_the_modules_that_the_run_began_with(cases, tmp_path, from_adapter):
    model = shutil.copytree(cases["phi"].model, tmp_path / "model")
    TOKENIZER.save_pretrained(model)
    start = {"adapter": cases["phi"].adapter} if from_adapter else {"modules_to_save": FAMILIES["phi"][1]}
    FineTuner(model, output_dir=tmp_path / "out", max_steps=2, save_steps=1, **QUICK | start).train(PAIRS)

    models = Models(str(model), tmp_path / "out/checkpoints/step-1", start.get("adapter"))
    (expected, _), _ = paper_step(models, "dpo", PAIRS, beta=0.1)
    losses = [line["loss"] for line in lines(tmp_path / "out")]
    assert losses == pytest.approx([math.log(2), expected], rel=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"modules_to_save": ["down_proj"]}, "not the embedding, the head or a norm.*embed_tokens, input_layernorm"),
        ({"modules_to_save": "lm_head", "target_modules": "lm_head"}, "in both"),
        ({"ensure_weight_tying": True, "target_modules": "lm_head"}, "not in `target_modules`. Remove it"),
        ({"modules_to_save": "lm_head", "new_tokens": ["<a>"]}, "tied.*both or neither"),
    ],
)
def test_what_cannot_be_trained_whole_is_refused(cases, keys, message):
    with pytest.raises(InputError, match=message):
        FineTuner(cases["gemma2"].model, **keys).plan()


def test_an_adapter_that_lacks_a_module_is_refused(cases, tmp_path):
    case = cases["gemma2"]
    path = shutil.copytree(case.adapter, tmp_path / "lacking") / "adapter_model.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items() if "lm_head" not in key}, path)
    with pytest.raises(InputError, match="lacks base_model.model.lm_head.weight"):
        FineTuner(case.model, adapter=path.parent).plan()
    with pytest.raises(InputError, match="lacks base_model.model.lm_head.weight"):
        FineTuner.load(path.parent).merge(tmp_path / "merged")
