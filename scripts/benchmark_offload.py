"""Offloading at real sizes on a CPU, where the process stands for the card. Models come from random_model.py.

fits MODEL 4GB   two steps under that max_memory: peak resident memory, and whether every adapter matrix moved
long MODEL 12GB  the same for one step on one 32,768-token row
gradients MODEL  every gradient with all layers on disk, against `single`
streaming MODEL  resident weights against streaming from a cold page cache, by mapping the files and by copying
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

from random_model import random_rows
from safetensors import safe_open

from loratune import FineTuner
from loratune.operations.preparation import Preparation
from loratune.placement.memory import peak_resident_bytes
from loratune.placement.offload.mapper import CheckpointLayer, Mapper
from loratune.placement.offload.streamer import Streamer
from loratune.system.sizes import GB, parse_size

STEPS = 5  # of each side of `streaming`


def fits(arguments: argparse.Namespace, scratch: str, rows: list[dict], steps: int, **keys) -> dict:
    keys |= {"max_memory": arguments.max_memory, "quantization": arguments.quantization, "output_dir": scratch}
    tuner = FineTuner(arguments.model, dataset=rows, batch_size=len(rows), max_steps=steps, **keys)
    seconds = []
    result = tuner.train(on_step=lambda line: seconds.append(round(line["seconds"], 1)))
    peak = peak_resident_bytes()
    # Adam's first moment is non-zero exactly where an update has moved the weights. A needs a second step.
    with safe_open(result.output_dir / f"checkpoints/step-{steps}/optimizer.safetensors", "pt") as file:
        names = file.keys()
        moved = [bool(file.get_tensor(name).any()) for name in names if name.endswith("/exp_avg")]
    plan = json.loads((result.output_dir / "plan.json").read_text())
    return {
        "strategy": plan["strategy"],
        "peak_gb": round(peak / GB, 2),
        "within": peak <= parse_size(arguments.max_memory),
        "moved": f"{sum(moved)} of {len(moved)}",
        "loss": result.metrics["loss"],
        "seconds": seconds,
    }


def keep_layers_on_disk() -> None:
    """Memory that holds two buffers also holds two layers, so no budget streams a model of only a few."""
    planned = Preparation.plan

    def plan(self, *args, **kwargs):
        spec, plan = planned(self, *args, **kwargs)
        tiers = plan.tiers and replace(plan.tiers, layer_homes=["disk"] * len(plan.tiers.layer_homes))
        return spec, replace(plan, tiers=tiers)

    Preparation.plan = plan


def gradients(arguments: argparse.Namespace, scratch: str) -> dict:
    keep_layers_on_disk()
    states = []
    for strategy in ("single", "offload"):
        keys = {"batch_size": 2, "max_steps": 2, "micro_batch_tokens": 8, "learning_rate": 1e-3}
        tuner = FineTuner(arguments.model, strategy=strategy, output_dir=f"{scratch}/{strategy}", **keys)
        tuner.train(random_rows(4, 8))
        states.append(safe_open(f"{scratch}/{strategy}/checkpoints/step-2/optimizer.safetensors", "pt"))

    single, offload = states
    errors = []
    for name in single.keys():  # noqa: SIM118  (it is no mapping)
        if name.endswith("/exp_avg"):  # Adam's running mean of the gradients
            expected = single.get_tensor(name)
            errors.append(float((offload.get_tensor(name) - expected).norm() / expected.norm()))
    return {"gradients": len(errors), "worst_relative_error": max(errors)}


def evict(folder: str) -> None:
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_cold(fetcher: type, model: str, reading: list[float]) -> None:
    """Empty the page cache before each layer is fetched, and note how long fetching takes."""
    fill = fetcher._fill

    def cold_fill(self, *args):
        evict(model)
        began = time.perf_counter()
        result = fill(self, *args)
        reading.append(time.perf_counter() - began)
        return result

    fetcher._fill = cold_fill


def streaming(arguments: argparse.Namespace, scratch: str) -> dict:
    def step_seconds(name: str, strategy: str) -> float:
        seconds = []
        tuner = FineTuner(
            arguments.model, strategy=strategy, batch_size=1, sample_replies=0, output_dir=f"{scratch}/{name}"
        )
        tuner.train(random_rows(STEPS, arguments.tokens), on_step=lambda line: seconds.append(line["seconds"]))
        return statistics.median(seconds[1:])

    keep_layers_on_disk()
    os.sync()
    reading = []
    read_cold(Mapper, arguments.model, reading)
    read_cold(Streamer, arguments.model, [])

    resident = step_seconds("resident", "single")
    mapped = step_seconds("mapped", "offload")
    with mock.patch.object(CheckpointLayer, "find", return_value=None):
        copied = step_seconds("copied", "offload")
    return {
        "resident_seconds": resident,
        "mapped_share": resident / mapped,
        "copied_share": resident / copied,
        "reading_over_computing": sum(reading) / STEPS / resident,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=("fits", "long", "gradients", "streaming"))
    parser.add_argument("model")
    parser.add_argument("max_memory", nargs="?")
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--quantization", default="none")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.check == "fits":
            figures = fits(arguments, folder, random_rows(1, arguments.tokens), 2)
        elif arguments.check == "long":
            figures = fits(arguments, folder, random_rows(1, 32768), 1, max_length=32768)
        elif arguments.check == "gradients":
            figures = gradients(arguments, folder)
        else:
            figures = streaming(arguments, folder)
    print(json.dumps(figures))
    sys.exit(not figures.get("within", True))
