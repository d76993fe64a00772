"""Tiny models, and the reference for numerics: plain transformers + PEFT, one unpadded example at a time."""

import io
import json
import pickle
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 320
LENGTHS = (37, 3, 21, 2, 60, 9, 14, 5)


def tiny_model(folder, model_type="llama", dtype=torch.float32, **changes):
    sizes = dict(hidden_size=64, intermediate_size=136, num_hidden_layers=4, num_attention_heads=4)
    sizes |= dict(num_key_value_heads=2, vocab_size=VOCAB, max_position_embeddings=4096, initializer_range=0.1)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | changes))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide a slip
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return str(folder)


def real_model(name):
    """The folder of a model from the Hub, with its weights in one format."""
    return snapshot_download(name, allow_patterns=["model.safetensors", "config.json", "tokenizer*.json"])


def refuses_old_bin_files():
    """Newer versions of torch will not read the format of before 1.6 safely."""
    torch.save({}, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    try:
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        return True
    return False


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def moved_adapter(folder, model, spread=0.05, **options):
    """An adapter whose B is not zero, since a zero B makes A's gradient zero."""
    torch.manual_seed(1)
    settings = dict(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM") | options
    adapted = get_peft_model(plain_model(model), LoraConfig(**settings))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=spread)
        if "modules_to_save" in name:
            parameter.data += spread * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return str(folder)


def token_rows(lengths=LENGTHS, vocab=VOCAB, seed=2):
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(3, vocab, (length,), generator=generator).tolist() for length in lengths]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]} for ids in rows]


def prefixed_rows(length=11):
    """The same rows after one untrained start, as after a system prompt."""
    (start,) = token_rows([length], seed=3)
    return [
        {"input_ids": start["input_ids"] + row["input_ids"], "labels": [-100] * length + row["labels"]}
        for row in token_rows()
    ]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def peft_step(model, adapter, rows):
    """The mean loss over the rows' targets, and its gradients. `model` is a folder or a plain model."""
    base = plain_model(model) if isinstance(model, str) else model
    adapted = PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()
    targets, total = sum(label != -100 for row in rows for label in row["labels"][1:]), 0.0
    for row in rows:
        logits = adapted(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum") / targets
        loss.backward()
        total += loss.item()
    named = {name.replace(".modules_to_save", ""): p for name, p in adapted.named_parameters()}
    gradients = {name: p.grad for name, p in named.items() if p.grad is not None}
    return total, {name.replace(".default", "").replace("vector.weight", "vector"): g for name, g in gradients.items()}


def one_step_keys(rows):
    return dict(batch_size=len(rows), max_steps=1, max_grad_norm=0, sample_replies=0)


def stored_step(output_dir):
    """A one-step run's loss and gradients. Adam's first moment is then a tenth of the gradient, on any placement."""
    folder = Path(output_dir)
    loss = json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])["loss"]
    state = load_file(folder / "checkpoints" / "step-1" / "optimizer.safetensors")
    return loss, {key.removesuffix("/exp_avg"): value * 10 for key, value in state.items() if key.endswith("/exp_avg")}


def our_step(model, adapter, rows, output_dir, **keys):
    """The same, from one step through the public interface."""
    from loratune import FineTuner

    FineTuner(model, adapter=adapter, output_dir=output_dir, **{"dtype": "fp32"} | one_step_keys(rows) | keys).train(
        rows
    )
    return stored_step(output_dir)


def assert_same_step(ours, expected, tolerance=1e-4):
    assert abs(ours[0] - expected[0]) <= tolerance * abs(expected[0])
    assert set(ours[1]) == set(expected[1])
    for name, gradient in expected[1].items():
        assert gradient.norm() > 0, name
        assert (ours[1][name] - gradient).norm() <= tolerance * gradient.norm(), name


def cosine(ours, expected):
    flat = [torch.cat([step[1][name].flatten() for name in expected[1]]).double() for step in (ours, expected)]
    return float(torch.nn.functional.cosine_similarity(*flat, dim=0))
