"""What a step of decoding, one new token for every sample, costs on stand-in cards. These are counts, never times.

    tests/standin/run --sizes 1xRTX4090 python scripts/count_generation.py loratune 8b nf4 [key=value ...]
    tests/standin/run --sizes 1xRTX4090 python scripts/count_generation.py peft 8b nf4

The adapter is r=16 on all linear layers, and tokens are sampled at temperature 1. A step's counts are the mean over
all steps, with the prompts' own left out. A wait is for all the work in the card's queue. A wait for an event is
counted apart: loratune's is for the step before the one in the queue.
"""

import argparse
import json
import os
import tempfile

import torch
import yaml
from count_work import GIB, SHAPES, SIZES, TARGETS, peft_model
from standin import counts, hollow_checkpoint
from transformers import AutoConfig

from loratune import FineTuner
from loratune.generate.completions import complete
from loratune.generate.sample import Sample
from loratune.generate.sampling import Sampling
from loratune.generate.stops import Stops


class TokenCounter:
    """Notes the counts when each step's tokens reach the host."""

    def __init__(self) -> None:
        self.marks: list[dict[str, int]] = []
        self._event_waits = 0
        synchronize = torch.cuda.Event.synchronize

        def counted(event: torch.cuda.Event) -> None:
            self._event_waits += 1
            synchronize(event)

        torch.cuda.Event.synchronize = counted

    def mark(self) -> None:
        if not self.marks:  # loading and reading prompts are not the steps'
            torch.cuda.reset_peak_memory_stats()
        totals = {name: getattr(counts, name) for name in ("launches", "waits", "uploaded")}
        self.marks.append(totals | {"event_waits": self._event_waits})

    def figures(self) -> dict:
        first, *between, last, _ = self.marks  # loratune queues no step between the last two
        step = {name: (last[name] - first[name]) / (len(between) + 1) for name in first}
        return {
            "launches": round(step["launches"]),
            "waits": round(step["waits"], 2),
            "event_waits": round(step["event_waits"], 2),
            "bus_gib": round(step["uploaded"] / GIB, 2),
            "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 2),
        }


def run_loratune(folder: str, prompts: torch.Tensor, options: argparse.Namespace, counter: TokenCounter) -> None:
    def add(sample: Sample, token: int, is_finite: bool, stops: Stops) -> None:  # what is read here has no values
        sample.ids.append(0)
        if len(sample.ids) > len(counter.marks):
            counter.mark()

    Sample.add = add
    os.environ["LORATUNE_KERNELS"] = "unchecked"  # nothing is computed, so nothing can be compared or timed
    keys = {key: yaml.safe_load(value) for key, value in (setting.split("=", 1) for setting in options.settings)}
    tuner = FineTuner(folder, quantization=options.quantization, **keys)
    seeds = [range(options.samples)] * options.prompts
    sampling = Sampling(options.new_tokens, temperature=1.0)
    tuner._current.ready().generate(lambda model: complete(model, prompts.tolist(), seeds, sampling, Stops()))


def run_peft(folder: str, prompts: torch.Tensor, options: argparse.Namespace, counter: TokenCounter) -> None:
    def goes_on(*_: object, **__: object) -> bool:  # with no values, every row would seem to have ended
        counter.mark()
        return len(counter.marks) <= options.new_tokens

    model = peft_model(folder, options, {"r": 16, "lora_alpha": 32, "target_modules": TARGETS}).eval()
    model.get_base_model()._has_unfinished_sequences = goes_on
    ids = prompts.repeat_interleave(options.samples, 0).cuda()
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": options.new_tokens}
    model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **sampling)
    del counter.marks[0]  # from before the first token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tool", choices=["loratune", "peft"])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("quantization", choices=["none", "int8", "nf4"])
    parser.add_argument("settings", nargs="*", metavar="key=value", help="for loratune")
    parser.add_argument("--prompts", type=int, default=1)
    parser.add_argument("--samples", type=int, default=8, help="for each prompt")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=16, help="at least 3")
    options = parser.parse_args()

    sizes = dict(zip(SIZES.split(), SHAPES[options.shape], strict=True))
    prompts = torch.randint(100, 30000, (options.prompts, options.prompt_tokens))
    run = run_loratune if options.tool == "loratune" else run_peft
    counter = TokenCounter()
    with tempfile.TemporaryDirectory() as folder:
        hollow_checkpoint(AutoConfig.for_model("llama", **sizes, max_position_embeddings=8192), folder)
        run(folder, prompts, options, counter)
    print(json.dumps(counter.figures()))


if __name__ == "__main__":
    main()
