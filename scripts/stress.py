"""SIGKILL runs at random moments, half of them inside a save, and run the same command again.

On a CPU each finished run must be bit-identical to an uninterrupted one on the same placement, with dropout on.
With --flat, one long run shows instead whether memory and open files stay flat.
"""

import argparse
import json
import math
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

from loratune import FineTuner
from loratune.system.terminal import log

KEYS = {"batch_size": 3, "save_steps": 2, "lora_dropout": 0.1, "learning_rate": 1e-3, "micro_batch_tokens": 64}
# Each strategy's keys, and its share of the kills. Workers are slow to start, so they get few.
PLACEMENTS = {
    "single": ({}, 0.42),
    "offload": ({"max_host_memory": "1GB", "quantization": "int8"}, 0.42),
    "ddp": ({"devices": 2}, 0.08),
    "fsdp": ({"devices": 2}, 0.08),
}
REWARDS = """
def letters(completions, **columns):
    return [float(sum(map(str.isalpha, completion))) for completion in completions]
"""


def _train(keys: dict) -> None:
    log.setLevel("WARNING")
    FineTuner(**keys).train()


def _steps(folder: Path) -> list[int]:
    path = folder / "metrics.jsonl"
    return [json.loads(line)["step"] for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _kill(process: multiprocessing.Process, chance: random.Random) -> None:
    """Either the user's process or, where there are any, one worker. Nothing may be left running."""
    family = psutil.Process(process.pid).children(recursive=True)
    workers = [child for child in family if not child.children()]
    (chance.choice(workers) if workers and chance.random() < 0.3 else process).kill()
    process.join(60)
    _, alive = psutil.wait_procs(family, timeout=0)
    deadline = time.monotonic() + 60
    while any(map(_is_running, alive)):
        assert time.monotonic() < deadline, f"left behind: {alive}"
        time.sleep(0.05)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_and_resume(scratch: Path, keys: dict, kills: int, seed: int) -> tuple[Path, Path, int]:
    """The interrupted run's folder, the uninterrupted one's, and the kills that met a live run."""
    context = multiprocessing.get_context("forkserver")  # imports once, not once a kill
    context.set_forkserver_preload(["loratune.tuner", "transformers.models.llama.modeling_llama"])
    chance = random.Random(seed)
    folder = scratch / "killed"
    expected = scratch / "whole"
    landed = 0
    for number in range(kills):
        target = len(_steps(folder)) + chance.randint(1, 3)
        process = context.Process(target=_train, args=[KEYS | keys | {"output_dir": str(folder)}])
        process.start()
        while process.is_alive() and len(_steps(folder)) < target:
            time.sleep(0.01)
        while number % 2 and process.is_alive() and not any((folder / "checkpoints").glob(".partial-*")):
            time.sleep(0.0002)
        time.sleep(chance.random() * (0.002 if number % 2 else 0.05))
        if process.is_alive():
            _kill(process, chance)
            landed += 1
    for output in (folder, expected):
        FineTuner(**KEYS | keys | {"output_dir": output}).train()
    assert _steps(folder) == list(range(1, keys["max_steps"] + 1))
    return folder, expected, landed


def flat(keys: dict, steps: int) -> None:
    def report(line: dict) -> None:
        if line["step"] % (steps // 10) == 0:
            process = psutil.Process()
            print({"step": line["step"], "resident_mb": process.memory_info().rss >> 20, "files": process.num_fds()})

    FineTuner(**KEYS | keys | {"max_steps": steps, "save_steps": 50}).train(on_step=report)


def write_jobs(scratch: Path) -> tuple[str, dict[str, dict]]:
    """A tiny model, and each objective's keys."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.objectives.formulas import PAIRS, TOKENIZER
    from tests.reference import tiny_model, token_rows, write_rows

    model = tiny_model(scratch / "model")
    TOKENIZER.save_pretrained(model)
    rewards = scratch / "rewards.py"
    rewards.write_text(REWARDS)
    prompts = [{"prompt": pair["prompt"]} for pair in PAIRS]
    sampling = {"rewards": [f"{rewards}:letters"], "num_generations": 3, "max_new_tokens": 6, "beta": 0.1}
    return model, {
        "sft": {"dataset": write_rows(scratch / "rows.jsonl", token_rows())},
        "dpo": {"dataset": write_rows(scratch / "pairs.jsonl", PAIRS)},
        "grpo": {"dataset": write_rows(scratch / "prompts.jsonl", prompts), **sampling},
    }


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    model, objectives = write_jobs(scratch)
    if arguments.flat:
        return flat({"model": model, "output_dir": scratch / "flat"} | objectives["sft"], 2000)

    for objective in arguments.objectives:
        for strategy in arguments.strategies:
            if (objective, strategy) == ("grpo", "fsdp"):  # which is refused
                continue
            placement, share = PLACEMENTS[strategy]
            kills = math.ceil(arguments.kills * share)
            keys = {"model": model, "strategy": strategy, "offload_dir": str(scratch), "max_steps": 5 * kills + 10}
            keys |= objectives[objective] | placement
            *folders, landed = kill_and_resume(scratch / objective / strategy, keys, kills, arguments.seed)
            same = len({(folder / "adapter_model.safetensors").read_bytes() for folder in folders}) == 1
            print({"objective": objective, "strategy": strategy, "kills": landed, "bit_identical": same}, flush=True)
            assert same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=25, help="for each objective")
    parser.add_argument("--objectives", nargs="+", choices=["sft", "dpo", "grpo"], default=["sft", "dpo", "grpo"])
    parser.add_argument("--strategies", nargs="+", choices=list(PLACEMENTS), default=list(PLACEMENTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--flat", action="store_true")
    log.setLevel("WARNING")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
