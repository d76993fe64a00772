"""loratune beside TRL + PEFT, each in its own process, on the same rows, model and LoRA shape.

    python scripts/benchmark.py gsm8k.jsonl --sides trl loratune
    python scripts/benchmark.py gsm8k.jsonl --model 7b-width --steps 2 --sides trl-int8 trl loratune-int8
    python scripts/benchmark.py gsm8k.jsonl --model qwen3-moe --steps 2 --sides trl:16 loratune
    python scripts/benchmark.py gsm8k.jsonl --row-length 2048 --batch 1 --steps 1 --splits 1 --repeats 1

Both sides get the same token ids and labels, steps and malloc settings. The first step is not timed. loratune's first
run starts with empty caches. With --row-length, examples are joined into rows of that length, both sides recompute
every layer, and malloc gives memory back at once, so that the peak follows the tensors that are alive.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MB, GB = 2**20, 2**30


def best_dtype():
    import torch

    from loratune.kernels.support import support

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return device, torch.bfloat16 if support(device).bf16 else torch.float32


def run_loratune(job: dict, on_loaded, on_step) -> None:
    from loratune import FineTuner
    from loratune.train.loop import Loop

    def start(loop, own_job, model, caller, start=Loop.__init__):
        if job["recompute"]:  # no key asks for it: the plan recomputes only what does not fit
            model.follow(replace(model.plan, recomputed_layers=len(model.network.layers)))
        on_loaded(model.network)
        start(loop, own_job, model, caller)

    Loop.__init__ = start
    keys = {"batch_size": job["batch"], "quantization": job["quantization"], "output_dir": job["scratch"], "devices": 1}
    FineTuner(job["model"], sample_replies=0, max_length=job["longest"], **keys).train(
        job["rows"], on_step=lambda _: on_step()
    )


def run_trl(job: dict, on_loaded, on_step) -> None:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from loratune.placement.memory import NEVER, set_malloc_thresholds

    class Timer(TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            on_loaded(model)

        def on_step_end(self, *args, **kwargs):
            on_step()

    set_malloc_thresholds(GB, NEVER)
    device, dtype = best_dtype()
    quantized = {
        "int8": {"load_in_8bit": True},
        "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype},
    }.get(job["quantization"])
    options = {"quantization_config": BitsAndBytesConfig(**quantized)} if quantized else {}
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype, device_map={"": device}, **options)
    if job["recompute"]:  # weights mapped from their file are not resident until read, and would count as activations
        for parameter in model.parameters():
            parameter.detach().max()
    settings = SFTConfig(
        job["scratch"],
        per_device_train_batch_size=job["split"],
        gradient_accumulation_steps=job["batch"] // job["split"],
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        gradient_checkpointing=job["recompute"],
        bf16=dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        max_length=None,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
    SFTTrainer(
        model,
        settings,
        train_dataset=Dataset.from_list([rows[index] for index in job["order"]]),
        processing_class=AutoTokenizer.from_pretrained(SMALL),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Timer()],
    ).train()


def child(job: dict) -> None:
    import psutil
    import torch

    from loratune.placement import memory

    if job["recompute"]:  # from the start, or tensors would wander through the holes that loading leaves in the heap
        memory.set_malloc_thresholds(MB // 8, MB // 8)
        memory.set_malloc_thresholds = lambda *_: None
    on_card = torch.cuda.is_available()
    ends = []
    at_start = {}

    def on_loaded(model: torch.nn.Module) -> None:
        at_start["trained"] = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        if on_card:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
        at_start["loaded"] = torch.cuda.memory_allocated() if on_card else psutil.Process().memory_info().rss

    def on_step() -> None:
        if on_card:
            torch.cuda.synchronize()
        ends.append((time.time(), torch.cuda.max_memory_allocated() if on_card else memory.peak_resident_bytes()))

    (run_trl if job["tool"] == "trl" else run_loratune)(job, on_loaded, on_step)
    print(json.dumps({"ends": [end for end, _ in ends], "peak": ends[-1][1], **at_start}))


def measure(job: dict, step_tokens: list[int], cache: Path) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        began = time.time()
        command = [sys.executable, __file__, "--child", json.dumps({**job, "scratch": scratch})]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"LORATUNE_CACHE": str(cache)})
    if done.returncode:
        sys.exit(f"{job['tool']} failed:\n{done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    ends = result["ends"]
    return {
        "tokens_per_second": sum(step_tokens[1 : len(ends)]) / (ends[-1] - ends[0]),
        "peak_gb": result["peak"] / GB,
        "above_weights_gb": (result["peak"] - result["loaded"]) / GB,
        "seconds_to_first_step": ends[0] - began,
        "trained_parameters": result["trained"],
    }


def product_limit(int8: bool) -> float:
    """The best FLOP/s of a large matrix product."""
    import torch

    from loratune.kernels.support import support
    from loratune.system.internals import int8_mm

    device, dtype = best_dtype()
    int8 = int8 and support(device).int8
    left, right = (
        (20 * torch.randn(rows, 4096, device=device)).to(torch.int8 if int8 else dtype) for rows in (1024, 4096)
    )
    seconds = []
    for _ in range(8):
        began = time.perf_counter()
        (int8_mm if int8 else torch.mm)(left, right.T)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * 1024 * 4096 * 4096 / min(seconds)


def write_rows(arguments: argparse.Namespace, model: str, path: Path) -> tuple[list[dict], list[int]]:
    """The rows, and the order in which loratune's steps take them."""
    import numpy as np

    from loratune import FineTuner
    from loratune.data.steps import Steps
    from loratune.operations.preparation import Preparation

    count, length = arguments.batch * (arguments.steps + 1), arguments.row_length
    keys = {"dataset": arguments.dataset, "batch_size": arguments.batch, "max_examples": None if length else count}
    config = FineTuner(SMALL, **keys).config
    examples, _ = Preparation(config).examples()
    pairs = list(map(examples.__getitem__, range(len(examples))))
    if length:
        joined = (
            np.concatenate(column)[: count * length].reshape(count, length) for column in zip(*pairs, strict=True)
        )
        pairs = list(zip(*joined, strict=True))
    vocab = Preparation(config.replace(model=model)).unplaced.vocab_size
    rows = [
        {"input_ids": (ids % vocab).tolist(), "labels": np.where(labels < 0, labels, labels % vocab).tolist()}
        for ids, labels in pairs
    ]
    steps = Steps(config, len(rows))
    for index in steps.examples(1) if arguments.first_step_length else ():
        rows[index] = {name: values[-arguments.first_step_length :] for name, values in rows[index].items()}
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows, [index for step in range(steps.total) for index in steps.examples(step + 1)]


def needed_flops(model: str, rows: list[dict], batch: int) -> tuple[int, int]:
    """In the layers and in the head: 4 for each frozen matrix parameter and each token that passes through it."""
    import numpy as np

    from loratune import FineTuner
    from loratune.data.store import StoredSequence
    from loratune.model.batch import pack
    from loratune.model.network import Network
    from loratune.operations.preparation import Preparation
    from loratune.plan.inputs import LayerShape

    network = Network(Preparation(FineTuner(model).config).unplaced)
    examples = [StoredSequence(np.array(row["input_ids"]), np.array(row["labels"])) for row in rows]
    steps = (pack(examples[at : at + batch], share_prefix=True) for at in range(0, len(rows), batch))
    tokens = sum(step.host.input_ids.numel() for step in steps)  # a shared prefix counts once a step
    targets = sum(label != -100 for row in rows for label in row["labels"])
    last_mlp, head = network.layer_blocks[-1].name + ".mlp", network.table_blocks[-1].frozen_weights[0].format
    frozen_weights = [frozen for block in network.layer_blocks for frozen in block.frozen_weights]
    expert_share = LayerShape.of(network).expert_share
    layers = 0
    for frozen in frozen_weights:
        share = expert_share if ".experts." in frozen.name else 1
        passing = targets if frozen.name.startswith(last_mlp) else tokens
        layers += int(share * frozen.format.rows * frozen.format.columns * passing)
    return 4 * layers, 4 * head.rows * head.columns * targets


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    from random_model import OTHER_FAMILIES, llama_config, write_model, write_other_family

    from loratune.system.hardware import cpu_flags

    model, batch, data = arguments.model, arguments.batch, scratch / "rows.jsonl"
    if model == "7b-width":
        model = str(write_model(scratch / "model", llama_config("7b", 4, 8192)))
    if model in OTHER_FAMILIES:
        model = str(write_other_family(scratch / "model", model))
    rows, order = write_rows(arguments, model, data)
    step_tokens = [sum(len(rows[i]["input_ids"]) for i in order[at : at + batch]) for at in range(0, len(order), batch)]
    in_layers, in_head = needed_flops(model, [rows[index] for index in order[batch:]], batch)
    print(f"{best_dtype()[0]}, with {sorted(cpu_flags() & {'avx2', 'avx512f', 'avx512_bf16', 'avx512_vnni'})}")
    shared = {
        "model": model,
        "rows": str(data),
        "order": order,
        "batch": batch,
        "recompute": bool(arguments.row_length),
    }
    shared["longest"], jobs = max(len(row["input_ids"]) for row in rows), {}
    for side in arguments.sides:
        name, _, own_split = side.partition(":")
        tool, _, quantization = name.partition("-")
        for split in [None] if tool != "trl" else [int(own_split)] if own_split else arguments.splits:
            jobs[side, split] = shared | {"tool": tool, "quantization": quantization or "none", "split": split}
    runs = {key: [] for key in jobs}
    float_limit = int8_limit = 0.0  # the best of all tries: one taken in a slow moment would flatter a share
    for _ in range(arguments.repeats):
        for (side, split), job in jobs.items():
            run = measure(job, step_tokens, scratch / f"cache-{side}")
            float_limit = max(float_limit, product_limit(False))
            if job["quantization"] == "int8":
                int8_limit = max(int8_limit, product_limit(True))
            runs[side, split].append(run)
            print(side, split, {name: round(value, 3) for name, value in run.items()}, file=sys.stderr, flush=True)
    medians = {key: {name: statistics.median(run[name] for run in own) for name in own[0]} for key, own in runs.items()}
    first = None
    for side in arguments.sides:
        key = max((key for key in medians if key[0] == side), key=lambda key: medians[key]["tokens_per_second"])
        figures, (cold, *warm) = medians[key], (run["seconds_to_first_step"] for run in runs[key])
        first = first or figures["tokens_per_second"]
        figures |= {"seconds_to_first_step": statistics.median(warm or [cold]), "cold_seconds_to_first_step": cold}
        figures["times_first_side"] = figures["tokens_per_second"] / first
        layers_limit = int8_limit if jobs[key]["quantization"] == "int8" else float_limit
        ideal_seconds = in_layers / layers_limit + in_head / float_limit
        figures["limit_gflops"] = layers_limit / 1e9
        figures["share_of_limit"] = ideal_seconds * figures["tokens_per_second"] / sum(step_tokens[1:])
        print(json.dumps({"side": side, "split": key[1], **{name: round(value, 3) for name, value in figures.items()}}))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        sys.exit(child(json.loads(sys.argv[2])))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--model", default=SMALL, help="a Hub id, a folder, 7b-width, qwen3.5 or qwen3-moe")
    parser.add_argument("--sides", nargs="+", default=["trl", "loratune"], help="such as loratune-int8 or trl-nf4:4")
    parser.add_argument(
        "--splits",
        nargs="+",
        type=int,
        default=[1, 2, 4, 8],
        help="TRL's micro-batch sizes to try, unless a side gives its own after a colon",
    )
    parser.add_argument("--batch", type=int, default=16, help="examples a step")
    parser.add_argument("--row-length", type=int, help="tokens in each row, for measuring memory")
    parser.add_argument("--first-step-length", type=int, help="cut the untimed step's rows to this, to save time")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
