"""Accuracy on real weights: gradient cosines against fp32 PEFT, and exact match on banking77."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from loratune import FineTuner
from loratune.operations.preparation import Preparation

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests import reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = ["fp32-none", "bf16-none", "fp32-int8", "bf16-int8", "fp32-fp8"]


def with_outliers(model: str, folder: str) -> str:
    """The same function, in which four channels of each norm's output are 30 times as large."""
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for layer in plain.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        readers = {
            layer.input_layernorm: (attention.q_proj, attention.k_proj, attention.v_proj),
            layer.post_attention_layernorm: (mlp.gate_proj, mlp.up_proj),
        }
        for norm, linears in readers.items():
            channels = torch.randperm(len(norm.weight), generator=generator)[:4]
            norm.weight[channels] *= 30
            for linear in linears:
                linear.weight[:, channels] /= 30
    plain.save_pretrained(folder)
    return folder


def model_adapter_and_rows(gsm8k: str, outliers: bool, scratch: str) -> tuple[str, str, list[dict]]:
    model = MODEL.removesuffix("-Instruct")
    examples, _ = Preparation(FineTuner(model, dataset=gsm8k, max_examples=3).config).examples()
    rows = [
        {"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in map(examples.__getitem__, range(3))
    ]
    if outliers:
        model = with_outliers(model, f"{scratch}/model")
    adapter = reference.moved_adapter(f"{scratch}/adapter", model, spread=0.01, r=16, lora_alpha=32)
    return model, adapter, rows


def cosines(gsm8k: str, cases: list[str], outliers: bool, scratch: str) -> None:
    model, adapter, rows = model_adapter_and_rows(gsm8k, outliers, scratch)
    expected = reference.peft_step(model, adapter, rows)
    for case in cases:
        dtype, quantization = case.split("-")
        ours = reference.our_step(model, adapter, rows, f"{scratch}/{case}", dtype=dtype, quantization=quantization)
        figures = {"case": case, "cosine": reference.cosine(ours, expected), "loss_ratio": ours[0] / expected[0]}
        print(json.dumps(figures), flush=True)


def banking77(folder: str, quantization: str, scratch: str) -> None:
    keys = {"columns": {"prompt": "text", "completion": "category"}, "max_examples": 2000, "max_eval_examples": 300}
    tuner = FineTuner(MODEL, learning_rate=1e-3, quantization=quantization, output_dir=scratch, **keys)
    tuner.train(f"{folder}/train.csv")
    print(json.dumps({"quantization": quantization, **tuner.evaluate(f"{folder}/test.csv", generate=True)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", help="a JSONL file of questions and answers")
    parser.add_argument("--cases", nargs="+", default=CASES, help="for the cosines, each as dtype-quantization")
    parser.add_argument("--outliers", action="store_true", help="plant outlier channels first")
    parser.add_argument("--banking77", help="a folder with train.csv and test.csv")
    parser.add_argument("--quantization", default="none")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.gsm8k:
            cosines(arguments.gsm8k, arguments.cases, arguments.outliers, folder)
        if arguments.banking77:
            banking77(arguments.banking77, arguments.quantization, f"{folder}/banking77")
