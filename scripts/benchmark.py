"""loratune beside TRL + PEFT, each in its own process, on the same rows, model and LoRA shape.

    python scripts/benchmark.py gsm8k.jsonl --sides trl loratune
    python scripts/benchmark.py gsm8k.jsonl --model 7b-width --steps 2 --sides trl-int8 trl loratune-int8

Both sides get the same token ids and labels, steps and malloc settings. The first step is not timed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 16


def best_dtype():
    import torch

    from loratune.kernels.support import support

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return device, torch.bfloat16 if support(device).bf16 else torch.float32


def run_loratune(job: dict, on_step) -> None:
    from loratune import FineTuner

    keys = {"batch_size": BATCH, "quantization": job["quantization"], "output_dir": job["scratch"], "devices": 1}
    FineTuner(job["model"], sample_replies=0, **keys).train(job["rows"], on_step=lambda _: on_step())


def run_trl(job: dict, on_step) -> None:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from loratune.run.memory import set_malloc_thresholds

    class Timer(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            on_step()

    set_malloc_thresholds(2**30, 2**31 - 1)
    device, dtype = best_dtype()
    quantized = {
        "int8": {"load_in_8bit": True},
        "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype},
    }.get(job["quantization"])
    options = {"quantization_config": BitsAndBytesConfig(**quantized)} if quantized else {}
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype, device_map={"": device}, **options)
    settings = SFTConfig(
        job["scratch"],
        per_device_train_batch_size=job["split"],
        gradient_accumulation_steps=BATCH // job["split"],
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        gradient_checkpointing=False,
        bf16=dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        max_length=2048,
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
    ends = []

    def on_step() -> None:
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(time.time())

    (run_trl if job["tool"] == "trl" else run_loratune)(job, on_step)
    import torch

    from loratune.run.memory import peak_resident_bytes

    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak_resident_bytes()
    print(json.dumps({"ends": ends, "peak": peak}))


def measure(job: dict, step_tokens: list[int]) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        began = time.time()
        command = [sys.executable, __file__, "--child", json.dumps({**job, "scratch": scratch})]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job['tool']} failed:\n{done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    ends = result["ends"]
    speed = sum(step_tokens[1 : len(ends)]) / (ends[-1] - ends[0])
    return {"tokens_per_second": speed, "peak_gb": result["peak"] / 2**30, "seconds_to_first_step": ends[0] - began}


def product_limit(int8: bool) -> float:
    """The best FLOP/s of a large matrix product."""
    import torch

    from loratune.internals import int8_mm
    from loratune.kernels.support import support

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
    from loratune import FineTuner
    from loratune.data.steps import Steps
    from loratune.run.preparation import Preparation

    config = FineTuner(SMALL, dataset=arguments.dataset, max_examples=BATCH * (arguments.steps + 1)).config
    examples, _ = Preparation(config).examples()
    vocab, rows = Preparation(config.replace(model=model)).unplaced.vocab_size, []
    for ids, labels in map(examples.__getitem__, range(len(examples))):
        labels = [label if label < 0 else label % vocab for label in labels.tolist()]
        rows.append({"input_ids": (ids % vocab).tolist(), "labels": labels})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    steps = Steps(config, len(rows))
    return rows, [index for step in range(steps.total) for index in steps.examples(step + 1)]


def ideal_seconds(model: str, rows: list[dict], int8: bool) -> float:
    """4 FLOPs for each frozen matrix parameter and each token that passes through it, at the measured limit."""
    from loratune import FineTuner
    from loratune.model.network import Network
    from loratune.run.preparation import Preparation

    network = Network(Preparation(FineTuner(model).config).unplaced)
    tokens = sum(len(row["input_ids"]) for row in rows)
    targets = sum(label != -100 for row in rows for label in row["labels"])
    last_mlp, head = network.layer_units[-1].name + ".mlp", network.table_units[-1].slots[0].format
    slots = [slot for unit in network.layer_units for slot in unit.slots]
    layers = sum(s.format.rows * s.format.columns * (targets if s.name.startswith(last_mlp) else tokens) for s in slots)
    return 4 * layers / product_limit(int8) + 4 * head.rows * head.columns * targets / product_limit(False)


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    from random_model import llama_config, write_model

    from loratune.hardware import cpu_flags

    model = (
        str(write_model(scratch / "model", llama_config("7b", 4))) if arguments.model == "7b-width" else arguments.model
    )
    rows, order = write_rows(arguments, model, scratch / "rows.jsonl")
    step_tokens = [sum(len(rows[i]["input_ids"]) for i in order[at : at + BATCH]) for at in range(0, len(order), BATCH)]
    print(f"{best_dtype()[0]}, with {sorted(cpu_flags() & {'avx2', 'avx512f', 'avx512_bf16', 'avx512_vnni'})}")
    jobs = {}
    for side in arguments.sides:
        tool, _, quantization = side.partition("-")
        job = {
            "tool": tool,
            "quantization": quantization or "none",
            "model": model,
            "rows": str(scratch / "rows.jsonl"),
        }
        splits = arguments.splits if tool == "trl" else [None]
        jobs |= {(side, split): {**job, "split": split, "order": order} for split in splits}
    runs = {key: [] for key in jobs}
    for _ in range(arguments.repeats):
        for key, job in jobs.items():
            runs[key].append(measure(job, step_tokens))
            print(key, runs[key][-1], file=sys.stderr, flush=True)
    medians = {key: {name: statistics.median(run[name] for run in own) for name in own[0]} for key, own in runs.items()}
    first = None
    for side in arguments.sides:
        key = max((key for key in medians if key[0] == side), key=lambda key: medians[key]["tokens_per_second"])
        speed, timed = medians[key]["tokens_per_second"], [rows[index] for index in order[BATCH:]]
        first = first or speed
        share = ideal_seconds(model, timed, side.endswith("int8")) * speed / sum(step_tokens[1:])
        figures = {**medians[key], "times_first_side": speed / first, "share_of_limit": share}
        print(json.dumps({"side": side, "split": key[1], **{name: round(value, 2) for name, value in figures.items()}}))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        sys.exit(child(json.loads(sys.argv[2])))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--model", default=SMALL, help="a Hub id, a folder, or 7b-width")
    parser.add_argument("--sides", nargs="+", default=["trl", "loratune"], help="each may end in -int8 or -nf4")
    parser.add_argument("--splits", nargs="+", type=int, default=[1, 2, 4, 8], help="TRL's micro-batch sizes to try")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
