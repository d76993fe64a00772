"""The reference: plain transformers and PEFT, in the usual loop."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from gpu_parts.bench import Result
from gpu_parts.examples import EPSILON, IGNORED, LEARNING_RATE, Rows
from loratune.model.spec import DTYPES

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LINEARS = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]

Losses = Callable[[int], Iterator[Tensor]]  # from a step's number, the terms that add up to its loss


def with_lora(path: str, dtype: str, device: str, experts: bool = False, **options: Any) -> PeftModel:
    loading = {"dtype": DTYPES[dtype], "device_map": device, "use_kernels": False}  # or it downloads some
    targets = {"target_modules": LINEARS}
    if experts:
        loading["experts_implementation"] = "eager"
        targets = {"target_modules": ATTENTION, "target_parameters": EXPERTS}
    model = AutoModelForCausalLM.from_pretrained(path, **loading)
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, **targets, **options))


def round_to_nf4(model: PeftModel) -> None:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, weight in model.named_parameters():
        if "base_layer" in name and not weight.requires_grad:
            # As one row: on a CPU, bitsandbytes dequantizes wrongly where a block straddles rows.
            quantized = quantize_4bit(weight.data.view(1, -1), blocksize=64, quant_type="nf4")
            weight.data = dequantize_4bit(*quantized).view(weight.shape)


def supervised_losses(model: PeftModel, rows: Rows, split: int) -> Losses:
    """On padded micro-batches of `split` examples of like length."""
    rows = sorted(rows, key=lambda row: len(row["labels"]))
    dtype = model.get_input_embeddings().weight.dtype
    targets = sum(label != IGNORED for row in rows for label in row["labels"][1:])

    def padded(group: Rows, key: str, fill: int) -> Tensor:
        # Padding on the right needs no mask under causal attention, and is fastest with none.
        tensors = [torch.tensor(row[key]) for row in group]
        return pad_sequence(tensors, batch_first=True, padding_value=fill).to(model.device)

    def losses(step: int) -> Iterator[Tensor]:
        for first in range(0, len(rows), split):
            group = rows[first : first + split]
            batch = {"input_ids": padded(group, "input_ids", 0), "labels": padded(group, "labels", IGNORED)}
            with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
                loss = model(**batch, num_items_in_batch=targets, use_cache=False).loss
            yield loss

    return losses


def next_logprobs(model: PeftModel, prompt: list[int], reply: list[int]) -> tuple[Tensor, Tensor]:
    """At each token of the reply: its own log-probability, and that of the likeliest token."""
    ids = torch.tensor([prompt + reply], device=model.device)
    logprobs = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0], logprobs.amax(1)


def train(model: PeftModel, losses: Losses, steps: int) -> list[Result]:
    """Each step's metrics, under loratune's names."""
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, eps=EPSILON, weight_decay=0, fused=True)
    metrics = []
    for step in range(steps):
        start = time.perf_counter()
        total = torch.zeros((), device=model.device)
        optimizer.zero_grad()
        for loss in losses(step):
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        metrics.append({"loss": total.item(), "grad_norm": norm.item(), "seconds": time.perf_counter() - start})
    return metrics
