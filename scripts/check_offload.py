"""Long rows and offload at real sizes, on stand-in cards: the plan beside what the allocator and the driver count.

    tests/standin/run --sizes 1xRTX4090 python scripts/check_offload.py 8b nf4 1x100000 [key=value ...]

It takes two steps on full rows, and reports the second. With `objective=dpo` they are pairs, and with `objective=grpo`
prompts, whose replies all reach `max_new_tokens`. With `longest` for the length, as in `1xlongest`, it first finds the
longest row whose plan needs no disk. Nothing is computed and no weight is read: counts, never times.
"""

import argparse
import json
import os
import tempfile
import time
from bisect import bisect_left
from contextlib import suppress
from unittest import mock

import torch
import yaml
from check_plan_memory import Measured, reading_no_weights
from random_model import SHAPES, llama_config, random_rows
from standin import counts, hollow_checkpoint
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from loratune import FineTuner, InputError
from loratune.generate.sample import Sample
from loratune.system import hardware
from loratune.system.sizes import GB

LENGTHS = range(4096, 2**20 + 1, 4096)  # among which the longest is sought


def gib(size: int) -> float:
    return round(size / GB, 2)


def write_tokenizer(folder: str) -> None:
    """Its words are numbers, each its own token id."""
    words = Tokenizer(models.WordLevel({str(number): number for number in range(10)}, unk_token="1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} 0 {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", chat_template=template).save_pretrained(folder)


def text(words: int) -> str:
    return " ".join(map(str, torch.randint(1, 10, (words,)).tolist()))


def never_ending(sample: Sample, *_: object) -> None:
    """In place of a sampled token, which has no value here."""
    sample.ids.append(2)


def by_place(completions: list[str]) -> list[int]:
    """A reward that differs within every group, so that each is trained on."""
    return list(range(len(completions)))


def full_pairs(count: int, length: int) -> list[dict]:
    """A quarter of each side is its reply."""
    reply = length // 4 - 1
    return [{"prompt": text(length - reply - 2), "chosen": text(reply), "rejected": text(reply)} for _ in range(count)]


def two_steps(tuner: FineTuner, rows: list[dict]) -> dict:
    moved = []

    def step_ended(_: dict) -> None:
        moved.append(counts.uploaded + counts.downloaded)
        if len(moved) == 2:  # the first with the optimizer's state
            raise Measured

    with reading_no_weights(), mock.patch.object(Sample, "add", never_ending), suppress(Measured):
        tuner.train(rows, on_step=step_ended)

    cards = range(torch.cuda.device_count())
    return {
        "peak_gib": [gib(torch.cuda.max_memory_allocated(card)) for card in cards],
        "reserved_gib": [gib(torch.cuda.max_memory_reserved(card)) for card in cards],
        "times_out_of_memory": sum(torch.cuda.memory_stats(card).get("num_ooms", 0) for card in cards),
        "pinned_gib": gib(counts.peak_pinned),
        "host_bus_gib": gib(moved[1] - moved[0]),
    }


def check(folder: str, options: argparse.Namespace) -> dict:
    def tuner(length: int) -> FineTuner:
        keys = {"quantization": options.quantization, "batch_size": options.rows, "max_length": length}
        if options.keys.get("objective") == "grpo":
            keys["rewards"] = [by_place]
        return FineTuner(folder, output_dir=f"{folder}-out", max_steps=3, sample_replies=0, **keys | options.keys)

    def is_refused(length: int) -> bool:
        try:
            return tuner(length).plan().disk_bytes > 0 and not options.with_disk
        except InputError:
            return True

    if options.length == "longest":
        with mock.patch("loratune.plan.advice.refusal", return_value=""):  # its advice is not wanted here
            length = LENGTHS[bisect_left(LENGTHS, True, key=is_refused) - 1]
    else:
        length = int(options.length)

    began = time.process_time()
    plan = tuner(length).plan()
    print(plan, flush=True)
    figures = {
        "length": length,
        "planning_cpu_seconds": round(time.process_time() - began, 1),
        "cards": plan.cards,
        "estimated_step_seconds": round(plan.estimated_step_seconds, 1),
        "planned_gib": gib(plan.device_bytes),
        "planned_pinned_gib": gib(plan.pinned_bytes),
    }
    rows = random_rows(options.rows, length)
    if options.keys.get("objective") == "dpo":
        write_tokenizer(folder)
        rows = full_pairs(options.rows, length)
    if options.keys.get("objective") == "grpo":
        write_tokenizer(folder)
        rows = [{"prompt": text(length - 1)} for _ in range(options.rows)]
    return figures if options.plan_only else figures | two_steps(tuner(length), rows)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("quantization", choices=["none", "int8", "nf4"])
    parser.add_argument("size", help="a step's rows x their length, such as 2x2048")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--ram", type=int, default=256, help="in GB")
    parser.add_argument("--with-disk", action="store_true", help="let the longest row's plan use the disk")
    parser.add_argument("--plan-only", action="store_true")
    options = parser.parse_args()
    rows, options.length = options.size.split("x")
    options.rows = int(rows)
    pairs = (setting.split("=", 1) for setting in options.settings)
    options.keys = {key: yaml.safe_load(value) for key, value in pairs}
    return options


def main() -> None:
    options = read_options()
    os.environ["LORATUNE_KERNELS"] = "unchecked"  # nothing is computed, so nothing can be compared or timed
    config = llama_config(options.shape, positions=LENGTHS[-1])
    config.vocab_size = 128256  # Llama 3's
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(hardware, "_host_bytes", return_value=options.ram * GB),
    ):
        print(json.dumps(check(hollow_checkpoint(config, f"{scratch}/model"), options)))


if __name__ == "__main__":
    main()
