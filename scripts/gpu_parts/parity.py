"""loratune beside fp32 transformers + PEFT on a small model, from one adapter whose B is not zero."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer

from gpu_parts import examples, models, plain
from gpu_parts.bench import Bench, Result
from gpu_parts.examples import Rows
from loratune import FineTuner
from loratune.operations.preparation import Preparation
from loratune.plan import Plan

_STEPS = 2
# Relative errors, which grow as the format keeps fewer bits. `update` is the adapter's change over all steps.
_LIMITS = {
    "fp32": {"loss": 1e-4, "grad_norm": 1e-3, "update": 1e-3},
    "half": {"loss": 0.01, "grad_norm": 0.03, "update": 0.05},
    "int8": {"loss": 0.01, "grad_norm": 0.03, "update": 0.1},
    "fp8": {"loss": 0.01, "grad_norm": 0.03, "update": 0.3},
}
_MOST_SHORTFALL = 0.15  # in nats. A token picked at random falls short by about 3


class _Contest:
    """One model and one first adapter, for both sides to train."""

    def __init__(self, bench: Bench, experts: bool = False, published: str | None = None, **config: Any) -> None:
        self._bench = bench
        self._config = config
        self._folder = Path(tempfile.mkdtemp(dir=bench.folder))
        self._path = models.model(bench, "small", experts, published)
        floats = models.model(bench, "small", experts, published, unpacked=True)
        self.tokenizer = AutoTokenizer.from_pretrained(floats)
        self.model = plain.with_lora(floats, "fp32", bench.device, experts, init_lora_weights=False)
        if config.get("quantization") == "nf4":  # NF4 changes the model, so the reference gets the same weights
            plain.round_to_nf4(self.model)
        self.model.save_pretrained(self._folder / "start")

    def tuner(self, **config: Any) -> FineTuner:
        folders = {"adapter": self._folder / "start", "output_dir": self._folder / "ours"}
        return examples.tuner(self._bench, self._path, **folders, **self._config, **config)

    def train_ours(self, rows: Rows, **config: Any) -> None:
        """Every step trains on all the rows."""
        self.tuner(max_steps=_STEPS, batch_size=len(rows), **config).train(rows)

    def prompt_ids(self, row: dict[str, Any]) -> list[int]:
        return self.tokenizer.encode(row["prompt"][0]["content"])

    def _adapter(self, name: str) -> Tensor:
        weights = load_file(self._folder / name / "adapter_model.safetensors")
        return torch.cat([weights[key].flatten() for key in sorted(weights)])

    def verdict(self, losses: plain.Losses, keys: tuple[str, ...] = ("loss", "grad_norm")) -> Result:
        """Trains the reference, and compares these metrics and the update."""
        expected = plain.train(self.model, losses, _STEPS)
        self.model.save_pretrained(self._folder / "expected")
        actual = [json.loads(line) for line in (self._folder / "ours/metrics.jsonl").read_text().splitlines()]

        errors = {}
        for key in keys:
            ratios = [ours[key] / theirs[key] for ours, theirs in zip(actual, expected, strict=True)]
            errors[key] = (torch.tensor(ratios, dtype=torch.float64) - 1).abs().max().item()  # keeps a NaN
        error = self._adapter("ours") - self._adapter("expected")
        update = self._adapter("expected") - self._adapter("start")
        errors["update"] = (error.norm() / update.norm()).item()

        coarsest = self._config.get("quantization") or self._config.get("dtype")
        limits = _LIMITS.get(coarsest, _LIMITS["half"])
        return {"ok": all(errors[key] <= limits[key] for key in errors), "errors": errors, "limits": limits}


@contextmanager
def _short_of_memory(layers: int, input_bytes: int, piece_tokens: int | None) -> Iterator[None]:
    """Plans as for a model far larger than its card: weights and layer inputs wait on every tier."""
    planned = Preparation.plan
    budgets = {"device": input_bytes, "host": input_bytes * layers // 2, "disk": input_bytes * layers}

    def crowded(plan: Plan) -> Plan:
        plan = replace(plan, recomputed_layers=layers, mlp_slice_tokens=piece_tokens)
        if plan.tiers is None:
            return replace(plan, spilled_inputs=budgets)
        homes = (["host", "disk", "host", "device"] * layers)[:layers]
        tiers = replace(plan.tiers, layer_homes=homes, input_bytes=budgets)
        return replace(plan, tiers=tiers, micro_batch_tokens=plan.micro_batch_tokens // 3)

    def plan(*args: Any, **kwargs: Any) -> Any:
        spec, plan = planned(*args, **kwargs)
        return spec, crowded(plan)

    with patch.object(Preparation, "plan", plan):
        yield


def supervised(bench: Bench, long_row: bool = False, **options: Any) -> Result:
    """With `long_row`, on a row that goes through the layers in pieces. `options` are those of a `_Contest`."""
    contest = _Contest(bench, **options)
    rows = [examples.token_row(30 if bench.tiny else 8000)] if long_row else examples.token_rows(bench, 256)
    tokens = sum(len(row["input_ids"]) for row in rows)
    config = contest.model.config
    crowding = nullcontext()
    if long_row or options.get("strategy") == "offload":
        input_bytes = 2 * tokens * config.hidden_size
        crowding = _short_of_memory(config.num_hidden_layers, input_bytes, tokens * 2 // 5 if long_row else None)
    with crowding:
        contest.train_ours(rows, max_length=tokens)
    return contest.verdict(plain.supervised_losses(contest.model, rows, split=1))


def without_kernels(bench: Bench, **options: Any) -> Result:
    """On torch's routes, which a kernel that fails its check falls back to. cuBLAS has limits of its own there."""
    with patch.dict(os.environ, LORATUNE_KERNELS="torch"):
        return supervised(bench, **options)


def dpo(bench: Bench, beta: float = 0.1) -> Result:
    contest = _Contest(bench)
    rows = examples.pairs(bench, 256)
    contest.train_ours(rows, beta=beta)

    def logprob(row: dict[str, Any], side: str) -> Tensor:
        reply = [*contest.tokenizer.encode(row[side][0]["content"]), contest.tokenizer.eos_token_id]
        return plain.next_logprobs(contest.model, contest.prompt_ids(row), reply)[0].sum()

    def margin(row: dict[str, Any]) -> Tensor:
        return logprob(row, "chosen") - logprob(row, "rejected")

    with torch.no_grad():
        first_margins = [margin(row) for row in rows]

    def losses(step: int) -> Iterator[Tensor]:
        for row, first in zip(rows, first_margins, strict=True):
            yield -torch.nn.functional.logsigmoid(beta * (margin(row) - first)) / len(rows)

    return contest.verdict(losses)


def grpo(bench: Bench) -> Result:
    """The reference learns from the replies that loratune sampled. The loss is about 0, so it is not compared."""
    contest = _Contest(bench)
    group = 2 if bench.tiny else 8
    sampled = []  # for each step, each reply's prompt and tokens

    def recorded_reward(prompts: list[Any], completion_ids: list[list[int]], **_: object) -> list[float]:
        sampled.append(([contest.prompt_ids({"prompt": prompt}) for prompt in prompts], completion_ids))
        return examples.even_share(completion_ids)

    sampling = {"num_generations": group, "max_new_tokens": 3 if bench.tiny else 24, "temperature": 1.0}
    contest.train_ours(examples.prompts(bench, 64)[:4], objective="grpo", rewards=[recorded_reward], **sampling)

    def losses(step: int) -> Iterator[Tensor]:
        prompts, replies = sampled[step - _STEPS]
        rewards = torch.tensor(examples.even_share(replies), dtype=torch.float64).view(-1, group)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        for prompt, reply, advantage in zip(prompts, replies, advantages.flatten().tolist(), strict=True):
            logprobs, _ = plain.next_logprobs(contest.model, prompt, reply)
            yield -advantage * logprobs.sum() / sum(map(len, replies))

    return contest.verdict(losses, keys=("grad_norm",))


@torch.no_grad()
def generation(bench: Bench, **options: Any) -> Result:
    """How far any token of greedy replies falls short of the reference's likeliest. Near ties may go either way."""
    contest = _Contest(bench, **options)
    rows = examples.prompts(bench, 256)
    replies = contest.tuner().generate([row["prompt"] for row in rows], max_new_tokens=3 if bench.tiny else 80)
    shortfalls = []
    for row, reply in zip(rows, replies, strict=True):
        own, likeliest = plain.next_logprobs(contest.model, contest.prompt_ids(row), contest.tokenizer.encode(reply))
        shortfalls.append(likeliest - own)
    every = torch.cat(shortfalls).cpu()
    worst = every.max().item()
    return {"ok": worst <= _MOST_SHORTFALL, "shortfall": worst, "limit": _MOST_SHORTFALL, "tokens": len(every)}
