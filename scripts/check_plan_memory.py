"""The plan's memory beside the allocator's peak, for the shipped configs at their real sizes, on a stand-in driver.

    python scripts/check_plan_memory.py [CASE ...]

`python` needs torch's CUDA build. Each case takes two steps on full rows, under `tests/standin/run --sizes`.
Nothing is computed there, so no weight is read, and of several ranks only the first runs: all hold the same.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
GIB = 2**30


@dataclass(frozen=True)
class Case:
    config: str
    cards: str  # as the stand-in names them
    ram_gib: int
    keys: dict[str, object] = field(default_factory=dict)


CASES = {
    "7b-4xa100": Case("7b-4xa100", "4xA100-40", 256),
    "7b-32k-4xa100": Case("7b-32k-4xa100", "4xA100-40", 256),
    "7b-32k-device-map": Case("7b-32k-4xa100", "4xA100-40", 256, {"strategy": "device_map"}),
    "7b-fsdp-3xa40": Case("7b-fsdp-3xa40", "3xA40", 128),
    "70b-8xa100": Case("70b-8xa100", "8xA100-80", 512),
    "70b-1x24gb": Case("70b-1x24gb", "1xRTX4090", 64),
    "70b-4x4090": Case("70b-1x24gb", "4xRTX4090", 128, {"max_length": 512}),
}


class Measured(BaseException):
    """Ends the run. It is no Exception, so that the run does not try to save adapters that have no values."""


@contextmanager
def reading_no_weights() -> Iterator[None]:
    """Reading, zeroing and caching 137 GB on the host would take minutes, and changes nothing on a card."""
    import torch

    from loratune.placement.offload.cache import LayerCache
    from loratune.weights.checkpoint import Weights

    zeros = torch.zeros

    def read_block(self, block, raw=None, device=None):
        return torch.empty(block.nbytes, dtype=torch.uint8) if raw is None else raw

    def untouched_if_bytes(*sizes, **options):
        make = torch.empty if options.get("dtype") == torch.uint8 else zeros
        return make(*sizes, **options)

    with (
        mock.patch.object(Weights, "read_block", read_block),
        mock.patch.object(LayerCache, "prepare"),
        mock.patch.object(LayerCache, "read", lambda cache, block, raw: raw),
        mock.patch.object(LayerCache, "missing_bytes", return_value=0),
        mock.patch.object(torch, "zeros", untouched_if_bytes),
    ):
        yield


def run_first_rank(action, job, caller):
    """In place of starting the workers. On torch's fake process group, collectives wait for no one."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from loratune.placement import Group

    class FirstRank(Group):
        def from_first(self, action):
            return action()

        def largest(self, *values):
            return list(values)

    if dist.is_initialized():
        sys.exit("The plan ran out of memory.")
    dist.init_process_group("fake", rank=0, world_size=job.plan.processes, store=FakeStore())
    # In its second step DDP sends its buckets' order through the card, and would crash on the zeros that come back.
    with mock.patch.object(dist.Reducer, "_rebuild_buckets", return_value=False):
        return action(job, FirstRank(0, job.plan.processes), caller)


def report(name: str, plan, peak: int) -> None:
    sizes = f"planned {plan.device_bytes / GIB:.2f} GiB, peak {peak / GIB:.2f} ({plan.device_bytes / peak - 1:+.1%})"
    print(f"{name}: {plan.strategy}, {plan.work_summary()}: {sizes}", flush=True)


def measure(name: str) -> None:
    from random_model import llama_config, random_rows
    from standin import hollow_checkpoint

    from loratune import FineTuner, launch
    from loratune.system import hardware

    case = CASES[name]

    def step_ended(metrics: dict) -> None:
        if metrics["step"] == 2:  # the first with the optimizer's state
            report(name, plan, metrics["peak_memory_bytes"])
            raise Measured

    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        patches.enter_context(mock.patch.object(hardware, "_host_bytes", return_value=case.ram_gib * GIB))
        patches.enter_context(mock.patch.object(launch, "run_on_workers", run_first_rank))

        model = hollow_checkpoint(llama_config(name.partition("-")[0], positions=32768), f"{folder}/model")
        keys = {"model": model, "output_dir": f"{folder}/out", "max_steps": 1000, "eval_fraction": 0, **case.keys}
        path = ROOT / "configs" / f"{case.config}.yaml"
        config = FineTuner.from_yaml(path, eval_steps=None, **keys).config
        rows = random_rows(config.batch_size, config.max_length)
        tuner = FineTuner.from_yaml(path, dataset=rows, eval_steps=None, **keys)
        plan = tuner.plan()  # its self-check needs a tiny model's real weights, and is remembered
        with reading_no_weights(), suppress(Measured):
            tuner.train(on_step=step_ended)


def main(names: list[str]) -> None:
    if "STANDIN_COUNT" in os.environ:
        return measure(*names)
    environment = os.environ | {"LORATUNE_KERNELS": "unchecked"}
    for name in names or CASES:
        command = [ROOT / "tests/standin/run", "--sizes", CASES[name].cards, sys.executable, __file__, name]
        status = subprocess.run(command, env=environment, check=False).returncode
        if status:
            print(f"{name} ended with status {status}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
