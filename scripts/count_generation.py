"""What a step of decoding, one new token for every sample, costs on stand-in cards. These are counts, never times.

    tests/standin/run --sizes 1xRTX4090 python scripts/count_generation.py 8b nf4 [key=value ...]

The adapter is r=16 on all linear layers. A step's counts are the mean over all steps, with the prompts' own left out.
"""

import argparse
import json
import os
import tempfile

import torch
import yaml
from count_work import GIB, SHAPES, SIZES
from standin import counts, hollow_checkpoint
from transformers import AutoConfig

from loratune import FineTuner
from loratune.generate.completions import complete
from loratune.generate.sample import Sample
from loratune.generate.sampling import Sampling
from loratune.generate.stops import Stops

COUNTED = ("launches", "waits", "uploaded")


def count(model, options: argparse.Namespace) -> dict:
    marks = {}  # by the number of new tokens

    def add(sample: Sample, token: int, is_finite: bool, stops: Stops) -> None:  # what is read here has no values
        sample.ids.append(0)
        marks.setdefault(len(sample.ids), {name: getattr(counts, name) for name in COUNTED})

    Sample.add = add
    torch.cuda.reset_peak_memory_stats()
    prompts = torch.randint(100, 30000, (options.prompts, options.prompt_tokens)).tolist()
    seeds = [range(options.samples)] * options.prompts
    complete(model, prompts, seeds, Sampling(options.new_tokens, temperature=1.0), Stops())

    last = options.new_tokens - 1  # no step is queued between this token's reading and the next one's
    step = {name: (marks[last][name] - marks[1][name]) / (last - 1) for name in COUNTED}
    return {
        "strategy": model.plan.strategy,
        "launches": round(step["launches"]),
        "waits": round(step["waits"], 2),
        "bus_gib": round(step["uploaded"] / GIB, 2),
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("quantization")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--prompts", type=int, default=1)
    parser.add_argument("--samples", type=int, default=8, help="for each prompt")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=1024)
    options = parser.parse_args()
    keys = {key: yaml.safe_load(value) for key, value in (setting.split("=", 1) for setting in options.settings)}

    os.environ["LORATUNE_KERNELS"] = "unchecked"  # nothing is computed, so nothing can be compared or timed
    sizes = dict(zip(SIZES.split(), SHAPES[options.shape], strict=True))
    with tempfile.TemporaryDirectory() as folder:
        hollow_checkpoint(AutoConfig.for_model("llama", **sizes, max_position_embeddings=8192), folder)
        tuner = FineTuner(folder, quantization=options.quantization, **keys)
        print(json.dumps(tuner._current.ready().generate(lambda model: count(model, options))))


if __name__ == "__main__":
    main()
