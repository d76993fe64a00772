"""What a GRPO step costs on stand-in cards when every reply runs to its limit. These are counts, never times.

    tests/standin/run --sizes 1xRTX4090 python scripts/count_grpo.py 8b nf4 [key=value ...]

The second step is counted, since the optimizer has its state by then. The first one's replies are short, to save time.
"""

import argparse
import json
import os
import tempfile
from contextlib import suppress

import torch
import yaml
from benchmark_grpo import by_place
from count_work import GIB, SHAPES, SIZES, Counted
from standin import counts, hollow_checkpoint
from transformers import AutoConfig, AutoTokenizer

from loratune import FineTuner
from loratune.generate.sample import Sample

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_REPLY = 2  # tokens


class Phases:
    """A step samples, calls `reward`, trains, and calls `step_ended`."""

    def __init__(self) -> None:
        self.steps = 0
        self.figures: dict[str, dict] = {}
        self._launches = self._waits = 0

    def _note(self, phase: str) -> None:
        cards = range(torch.cuda.device_count())
        self.figures[phase] = {
            "launches": counts.launches - self._launches,
            "waits": counts.waits - self._waits,
            "peak_gib": round(max(map(torch.cuda.max_memory_allocated, cards)) / GIB, 2),
            "reserved_gib": round(max(map(torch.cuda.max_memory_reserved, cards)) / GIB, 2),
        }
        self._launches = counts.launches
        self._waits = counts.waits
        for card in cards:
            torch.cuda.reset_peak_memory_stats(card)

    def reward(self, completions: list) -> list[float]:
        if self.steps:
            self._note("sampling")
        return by_place(completions)

    def step_ended(self, line: dict) -> None:
        self._note("training")
        self.steps += 1
        if self.steps == 2:
            self.figures["step"] = {name: line[name] for name in ("target_tokens", "completion_length")}
            raise Counted


def count(folder: str, options: argparse.Namespace, keys: dict) -> dict:
    phases = Phases()

    def add(sample: Sample, *_: object) -> None:  # what is read here has no values
        sample.ids.append(sample.seed % 30000)
        sample.has_ended = not phases.steps and len(sample.ids) == SHORT_REPLY

    Sample.add = add
    keys = {"batch_size": 1, "max_new_tokens": 1024, "max_steps": 5000, "sample_replies": 0} | keys
    rows = [{"text": f"{row % 10}" + " a" * (options.prompt_tokens - 1)} for row in range(keys["batch_size"])]
    tuner = FineTuner(
        folder,
        dataset=rows,
        output_dir=f"{folder}/out",
        quantization=options.quantization,
        rewards=[phases.reward],
        **keys,
    )
    plan = tuner.plan()
    with suppress(Counted):
        tuner.train(on_step=phases.step_ended)
    planned = {"strategy": plan.strategy, "device_gib": round(plan.device_bytes / GIB, 2)}
    planned |= {use: round(size / GIB, 2) for use, size in plan.memory.items()}
    return {"plan": planned} | phases.figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("quantization")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    options = parser.parse_args()
    keys = {key: yaml.safe_load(value) for key, value in (setting.split("=", 1) for setting in options.settings)}

    os.environ["LORATUNE_KERNELS"] = "unchecked"  # nothing is computed, so nothing can be compared or timed
    sizes = dict(zip(SIZES.split(), SHAPES[options.shape], strict=True))
    with tempfile.TemporaryDirectory() as folder:
        hollow_checkpoint(AutoConfig.for_model("llama", **sizes, max_position_embeddings=8192), folder)
        AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
        print(json.dumps(count(folder, options, keys)))


if __name__ == "__main__":
    main()
