"""Time the preparation of short chats, beside TRL's, each in its own process and with an empty cache.

python scripts/benchmark_data.py --rows 1000000 --trl-rows 100000
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

TEXT = (
    "my card has not arrived yet and I would like to know when the payment for order will be refunded to account "
    "please check balance transfer fee limit today tomorrow thanks sorry we can help you with that right away"
)
WORDS = TEXT.split()


def write_chats(path: Path, rows: int) -> None:
    """Every text differs, so that no cache of tokenized text is flattered."""
    generator = random.Random(0)
    with path.open("w") as file:
        for row in range(rows):
            texts = [f"{' '.join(generator.choices(WORDS, k=generator.randint(6, 20)))} {row}." for _ in range(2)]
            messages = [
                {"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def with_loratune(model: str, path: str, scratch: str) -> Callable[[], int]:
    from loratune.config import make_config
    from loratune.data import load_tokenizer, prepare

    os.environ["LORATUNE_CACHE"] = scratch
    config = make_config({"model": model, "dataset": path})
    tokenizer = load_tokenizer(config)
    return lambda: int(prepare(config, tokenizer, vocab_size=len(tokenizer), max_length=2048)[0].lengths.sum())


def with_trl(model: str, path: str, scratch: str) -> Callable[[], int]:
    """TRL at its cheapest: it labels every token, and does not look for the assistant's."""
    import datasets
    import pyarrow.compute
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(model)
    shape = LlamaConfig(vocab_size=len(tokenizer), hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    network = LlamaForCausalLM(shape)
    settings = SFTConfig(scratch, max_length=2048, use_cpu=True, bf16=False, report_to=[])

    def run() -> int:
        rows = datasets.load_dataset("json", data_files=path, split="train", cache_dir=scratch)
        prepared = SFTTrainer(network, settings, train_dataset=rows, processing_class=tokenizer).train_dataset
        return pyarrow.compute.sum(pyarrow.compute.list_value_length(prepared.data["input_ids"])).as_py()

    return run


def measure(tool: str, model: str, path: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = {"loratune": with_loratune, "TRL": with_trl}[tool](model, path, scratch)
        wall, cpu = time.perf_counter(), time.process_time()
        tokens = run()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"tokens": tokens, "wall": wall, "cpu": cpu, "peak": peak}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=1_000_000, help="loratune runs on these, and on a tenth of them")
    parser.add_argument("--trl-rows", type=int, default=100_000)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure[0], options.model, options.measure[1])

    print("| Tool | Rows | Tokens | Wall s | CPU s | CPU µs a row | Peak memory MB |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for tool, rows in (("TRL", options.trl_rows), ("loratune", options.rows // 10), ("loratune", options.rows)):
            path = Path(folder, f"{rows}.jsonl")
            write_chats(path, rows)
            command = [sys.executable, __file__, "--model", options.model, "--measure", tool, str(path)]
            result = json.loads(subprocess.check_output(command).splitlines()[-1])
            print(
                f"| {tool} | {rows:,} | {result['tokens']:,} | {result['wall']:.1f} | {result['cpu']:.1f} "
                f"| {result['cpu'] / rows * 1e6:.0f} | {result['peak'] / 2**20:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
