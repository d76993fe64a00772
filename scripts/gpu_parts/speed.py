"""Speed and memory at real shapes, beside the plan's estimates and beside other tools."""

import gc
import json
import math
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import PeftModel
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_parts import examples, models, plain
from gpu_parts.bench import Bench, Result
from gpu_parts.examples import Rows

_GB = 2**30
_LONGEST = 1024
_NEW_TOKENS = 64
_PROMPT_TOKENS = 128
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Enough(Exception):
    """Ends a long run early. Only a run that is planned as long compiles its element-wise ops."""


def _warm_up(bench: Bench) -> int:
    """Steps that are not timed."""
    return 1 if bench.tiny else 2


def _watch_for_waits(bench: Bench, mode: str) -> None:
    if bench.on_card:
        torch.cuda.set_sync_debug_mode(mode)


def _measured(bench: Bench, path: str, rows: Rows, timed_steps: int = 3, **config: Any) -> Result:
    """Time and memory, each beside the plan's, and the host's waits for the card during the last step."""
    steps = _warm_up(bench) + (1 if bench.tiny else timed_steps)
    metrics: list[Result] = []

    def on_step(step: Result) -> None:
        metrics.append(step)
        _watch_for_waits(bench, "warn" if len(metrics) == steps - 1 else "default")
        if len(metrics) == steps:
            raise _Enough

    tuner = examples.tuner(bench, path, max_steps=steps + 1 if bench.tiny else 10_000, **config)
    with warnings.catch_warnings(record=True) as caught, suppress(_Enough):
        warnings.filterwarnings("always", "called a synchronizing")
        tuner.train(rows, on_step=on_step)
    waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]

    plan = json.loads(Path(tuner.config.output_dir, "plan.json").read_text())
    timed = metrics[_warm_up(bench) :]
    seconds = fmean(step["seconds"] for step in timed)
    peak = max(step["peak_memory_bytes"] for step in metrics)
    places = [f"{Path(wait.filename).name}:{wait.lineno}" for wait in waits]
    return {
        "ok": all(step["loss"] is not None for step in metrics),  # a step that is not finite has none
        "tokens_per_second": fmean(step["tokens"] for step in timed) / seconds,
        "step_seconds": seconds,
        "estimated_over_measured": plan["estimated_step_seconds"] / seconds,
        "peak_bytes": peak,
        "planned_over_peak": plan["device_bytes"] / peak,
        "host_waits": places if plan["processes"] == 1 else None,  # other processes are not watched
        "steps": [{key: step[key] for key in ("loss", "grad_norm", "seconds")} for step in metrics],
        "plan": plan,
    }


def supervised(bench: Bench, published: str | None = None, **config: Any) -> Result:
    path = models.model(bench, "8B", published=published)
    return _measured(bench, path, examples.token_rows(bench, _LONGEST), **config)


def experts(bench: Bench) -> Result:
    path = models.model(bench, "30B wide", experts=True)
    return _measured(bench, path, examples.token_rows(bench, _LONGEST))


def dpo(bench: Bench) -> Result:
    """No pair comes twice, so every step pays for its reference."""
    return _measured(bench, models.model(bench, "8B"), examples.pairs(bench, _LONGEST // 2, steps=5))


def grpo(bench: Bench) -> Result:
    sampling = {"num_generations": 2 if bench.tiny else 8, "max_new_tokens": 2 if bench.tiny else _NEW_TOKENS}
    rows = examples.prompts(bench, _PROMPT_TOKENS)
    path = models.model(bench, "8B")
    return _measured(bench, path, rows, 1, objective="grpo", rewards=[examples.even_share], **sampling)


def _on_a_smaller_card(bench: Bench, gigabytes: int, rows: Rows, **config: Any) -> Result:
    """torch's allocator is capped too, or a larger card would hide fragmentation."""
    path = models.model(bench, "8B")
    cap = None if bench.tiny else gigabytes * _GB
    cards = range(torch.cuda.device_count()) if cap else ()
    for card in cards:
        total = torch.cuda.get_device_properties(card).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (cap - _GB // 2) / total), card)
    result = _measured(bench, path, rows, 1, max_memory=cap, **config)
    for card in cards:
        torch.cuda.set_per_process_memory_fraction(1.0, card)
    return result | {"ok": result["ok"] and result["peak_bytes"] <= (cap or math.inf), "cap_bytes": cap}


def long_row(bench: Bench) -> Result:
    length = bench.tokens(32768)
    return _on_a_smaller_card(bench, 24, [examples.token_row(length)], batch_size=1, max_length=length)


def offload(bench: Bench) -> Result:
    """A model twice as large as the card. How well copies hide behind products does not depend on its width."""
    return _on_a_smaller_card(bench, 8, examples.token_rows(bench, _LONGEST), strategy="offload")


def _generation_rates(bench: Bench, generate: Callable[[list[list[int]], int], int]) -> Result:
    """`generate` takes prompts and a limit, and says how many tokens it wrote."""
    prompt = examples.token_row(bench.tokens(_PROMPT_TOKENS))["input_ids"]
    rates = {}
    for name, count in {"one": 1, "many": 2 if bench.tiny else 64}.items():
        prompts = [[2 + number, *prompt] for number in range(count)]  # no two start alike
        generate(prompts, 1 if bench.tiny else 4)  # loads and warms up
        start = time.perf_counter()
        written = generate(prompts, 2 if bench.tiny else _NEW_TOKENS)
        rates[f"written_per_second_for_{name}"] = written / (time.perf_counter() - start)
    return rates


def generation(bench: Bench) -> Result:
    tuner = examples.tuner(bench, models.model(bench, "8B"), max_steps=1)
    tuner.train(examples.token_rows(bench, 8))  # for an adapter

    def generate(prompts: list[list[int]], limit: int) -> int:
        replies = tuner.generate([tuner.tokenizer.decode(ids) for ids in prompts], max_new_tokens=limit)
        return sum(len(reply.split()) for reply in replies)

    return _generation_rates(bench, generate)


def best_split(bench: Bench, model: PeftModel) -> Result:
    """The speed at the fastest split of the batch that fits."""
    rows = examples.token_rows(bench, _LONGEST)
    tokens = sum(len(row["input_ids"]) for row in rows)
    speeds = {}
    for split in (8,) if bench.tiny else (2, 4, 8):
        with suppress(torch.OutOfMemoryError):
            *_, last = plain.train(model, plain.supervised_losses(model, rows, split), _warm_up(bench) + 1)
            speeds[split] = tokens / last["seconds"]
        gc.collect()
        torch.cuda.empty_cache()
    return {"ok": bool(speeds), "tokens_per_second": max(speeds.values(), default=None), "by_split": speeds}


def peft(bench: Bench) -> Result:
    """Generating, and then training."""
    model = plain.with_lora(models.model(bench, "8B"), bench.half if bench.on_card else "fp32", bench.device)

    def generate(prompts: list[list[int]], limit: int) -> int:
        ids = torch.tensor(prompts, device=model.device)
        # cuDNN's attention would be built anew for each length.
        with sdpa_kernel(_ALL_BUT_CUDNN):
            written = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit)
        return written[:, ids.shape[1] :].cpu().numel()

    rates = _generation_rates(bench, generate)
    result = best_split(bench, model) | {"checkpointing": False}
    if not result["ok"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        result = best_split(bench, model) | {"checkpointing": True}
    return result | rates
