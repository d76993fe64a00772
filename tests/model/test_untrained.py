"""Tokens whose rows were never trained are found from the weights, and named before training."""

from pathlib import Path

import pytest
import torch
from sweep_models import plain_network
from transformers import AutoTokenizer

from loratune import FineTuner
from loratune.model.untrained import untrained_tokens
from loratune.weights.checkpoint import Weights
from tests import reference
from tests.data.conftest import byte_tokenizer

TOKENIZER = byte_tokenizer()
END = TOKENIZER.eos_token_id


def found(model, tokenizer, ids, **keys):
    network = plain_network(str(model), **keys)
    return untrained_tokens(network, Weights([Path(model, "model.safetensors")], network.layout), tokenizer, ids)


def with_untrained_end(folder, table, tied=False, zero=False):
    """The end token's row is zero, or all but that of the rows which pad the table."""
    model = reference.plain_model(reference.tiny_model(folder, tie_word_embeddings=tied))
    weight = model.get_submodule(table).weight.data
    untrained = [END, *range(len(TOKENIZER), len(weight))]
    weight[untrained] = weight[-1] + 1e-3 * torch.randn_like(weight[untrained])
    if zero:
        weight[END] = 0
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "case", [dict(table="lm_head", tied=True), dict(table="lm_head"), dict(table="model.embed_tokens", zero=True)]
)
def test_only_the_untrained_row_is_found(tmp_path, case):
    assert found(with_untrained_end(tmp_path, **case), TOKENIZER, range(len(TOKENIZER))) == [END]


def test_an_adapter_on_the_head_can_tell_its_rows_apart(tmp_path):
    assert found(with_untrained_end(tmp_path, "lm_head"), TOKENIZER, [END], target_modules=["lm_head"]) == []


def test_the_remedy_is_named_before_the_first_step_and_ends_the_warning(tmp_path, said):
    model = with_untrained_end(tmp_path / "model", "lm_head")
    rows = [{"prompt": "Hello", "completion": "Hi"}]
    heard = []
    keys = dict(dtype="fp32", sample_replies=0)
    FineTuner(model, output_dir=tmp_path / "a", **keys).train(rows, on_step=lambda _: heard.append(said.text))
    assert f'`new_tokens: ["{TOKENIZER.eos_token}"]`' in heard[0]
    said.clear()
    FineTuner(model, output_dir=tmp_path / "b", new_tokens=[TOKENIZER.eos_token], **keys).train(rows)
    assert "never learnt" not in said.text


@pytest.mark.parametrize(
    ("name", "end", "expected"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "<|im_end|>", ["<|im_end|>"]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>", []),
        ("openai-community/gpt2", "<|endoftext|>", []),
    ],
)
def test_real_models(name, end, expected):
    model = Path(reference.real_model(name))
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer.encode(f"Natalia sold 48/2 = <<48/2=24>>24 clips in May.\n#### 72{end}")
    assert tokenizer.convert_ids_to_tokens(found(model, tokenizer, ids)) == expected
