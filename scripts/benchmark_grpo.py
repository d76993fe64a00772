"""GRPO beside TRL's, without vLLM: each in its own process, with the same settings, prompts and reward functions.

    python scripts/benchmark_grpo.py speed gsm8k.jsonl --steps 2 --batch 2 --new-tokens 64
    python scripts/benchmark_grpo.py learn --steps 20

`speed` times steps on GSM8K's questions. Its reward differs within every group, so that no group is skipped.
`learn` trains on sums of two digits, and scores both sides' adapters on held-out sums with loratune's `evaluate`.
The first step is not timed. TRL runs without gradient checkpointing, its faster way.
"""

import argparse
import itertools
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark import GB, SMALL, best_dtype

HELD_OUT_PAIRS = 15  # of digits, each in both orders


def by_place(completions, **_):
    return [float(place % 2) for place in range(len(completions))]


def has_the_answer(completions, answer, **_):
    from loratune.objectives.rewards.shipped import last_number

    return last_number(completions, answer)


REWARDS = {"speed": [by_place], "learn": [has_the_answer]}


def questions(path: str) -> list[dict]:
    rows = map(json.loads, Path(path).read_text().splitlines())
    return [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]


def sums() -> tuple[list[dict], list[dict]]:
    """Training and held-out rows. 3 + 4 and 4 + 3 are on the same side."""
    pairs = list(itertools.combinations_with_replacement(range(1, 10), 2))
    random.Random(0).shuffle(pairs)

    def rows(pairs: list[tuple[int, int]]) -> list[dict]:
        system = {"role": "system", "content": "Be brief."}
        return [
            {"prompt": [system, {"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
            for pair in pairs
            for a, b in sorted({pair, pair[::-1]})
        ]

    return rows(pairs[HELD_OUT_PAIRS:]), rows(pairs[:HELD_OUT_PAIRS])


def our_keys(job: dict) -> dict:
    import torch

    dtype = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[best_dtype()[1]]
    keys = {"rewards": REWARDS[job["task"]], "batch_size": job["batch"], "max_new_tokens": job["new_tokens"]}
    return keys | {"dtype": dtype, "devices": 1, "sample_replies": 0} | job["shared"]


def run_loratune(job: dict, step_ended) -> None:
    from loratune import FineTuner

    tuner = FineTuner(SMALL, output_dir=job["scratch"], **our_keys(job))
    tuner.train(job["train"], on_step=lambda line: step_ended(line["reward"], line["completion_length"]))


def run_trl(job: dict, step_ended) -> None:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from loratune.config import make_config
    from loratune.data.steps import Steps
    from loratune.placement.memory import NEVER, set_malloc_thresholds

    class Timer(TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            if "reward" in logs:
                step_ended(logs["reward"], logs["completions/mean_length"])

    set_malloc_thresholds(GB, NEVER)
    device, dtype = best_dtype()
    steps = Steps(make_config({"model": SMALL, **our_keys(job)}), len(job["train"]))
    in_order = [job["train"][index] for step in range(1, steps.total + 1) for index in steps.examples(step)]
    replies = job["batch"] * job["shared"]["num_generations"]
    split = job["split"] or replies
    config = GRPOConfig(
        job["scratch"],
        per_device_train_batch_size=split,
        gradient_accumulation_steps=replies // split,
        max_completion_length=job["new_tokens"],
        shuffle_dataset=False,
        gradient_checkpointing=False,
        bf16=dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **job["shared"],
    )
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(SMALL, dtype=dtype, device_map={"": device}),
        REWARDS[job["task"]],
        config,
        train_dataset=Dataset.from_list(in_order),
        processing_class=AutoTokenizer.from_pretrained(SMALL),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Timer()],
    )
    trainer.train()
    trainer.model.save_pretrained(job["scratch"])


def held_out_reward(job: dict, adapter: str | None) -> dict:
    """The standard error is over prompts, since the replies to one are not independent."""
    from loratune import FineTuner

    keys = our_keys(job)
    size = keys["num_generations"]
    means = []

    def group_means(completions, answer):
        scores = has_the_answer(completions, answer)
        means.extend(sum(scores[start : start + size]) / size for start in range(0, len(scores), size))
        return scores

    keys["rewards"] = [group_means]
    reward = FineTuner(SMALL, adapter=adapter, **keys).evaluate(job["held_out"])["reward"]
    means = means[-len(job["held_out"]) :]  # without the trial before the model is loaded
    error = math.sqrt(sum((mean - reward) ** 2 for mean in means) / (len(means) - 1) / len(means))
    return {"held_out_reward": round(reward, 3), "standard_error": round(error, 3)}


def child(job: dict) -> None:
    from loratune.placement.memory import peak_resident_bytes

    figures = {"side": job["side"]}
    is_trained = job["side"] != "untrained"
    if is_trained:
        steps = []
        run = run_trl if job["side"].startswith("trl") else run_loratune
        run(job, lambda reward, length: steps.append((time.perf_counter(), reward, length)))
        ends, rewards, lengths = zip(*steps, strict=True)
        figures |= {
            "seconds_a_step": round((ends[-1] - ends[0]) / (len(ends) - 1), 2),
            "completion_length": round(sum(lengths[1:]) / len(lengths[1:]), 1),
            "peak_gb": round(peak_resident_bytes() / GB, 2),
        }
    if job["held_out"]:
        if is_trained:
            figures["rewards"] = [round(reward, 2) for reward in rewards]
        figures |= held_out_reward(job, job["scratch"] if is_trained else None)
    print(json.dumps(figures))


def main(options: argparse.Namespace) -> None:
    shared = {"learning_rate": options.learning_rate, "lr_scheduler_type": "constant", "warmup_steps": 0}
    shared |= {"num_generations": options.generations, "beta": options.beta, "seed": options.seed}
    if options.task == "speed":
        shared["max_steps"] = options.steps + 1
        train, held_out = questions(options.dataset)[: options.batch * shared["max_steps"]], []
    else:
        shared["max_steps"] = options.steps
        train, held_out = sums()
        train = train[: len(train) // options.batch * options.batch]  # so that every step is a whole one

    for side in options.sides:
        with tempfile.TemporaryDirectory() as scratch:
            job = {"task": options.task, "side": side, "split": int(side.partition(":")[2] or 0)}
            job |= {"batch": options.batch, "new_tokens": options.new_tokens, "shared": shared}
            job |= {"train": train, "held_out": held_out, "scratch": f"{scratch}/out"}
            command = [sys.executable, __file__, "--child"]
            done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{side} failed:\n{done.stderr[-2000:]}")
        print(done.stdout.splitlines()[-1], flush=True)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks = parser.add_subparsers(dest="task", required=True)
    speed = tasks.add_parser("speed")
    speed.add_argument("dataset", help="GSM8K, as JSON lines")
    learn = tasks.add_parser("learn")
    for task in (speed, learn):
        task.add_argument("--sides", nargs="+", help="loratune, untrained, trl, or trl:N with N replies a micro-batch")
        task.add_argument("--batch", type=int, help="prompts a step")
        task.add_argument("--steps", type=int, help="for speed, after the first")
        task.add_argument("--new-tokens", type=int)
        task.add_argument("--learning-rate", type=float)
        task.add_argument("--generations", type=int, default=8)
        task.add_argument("--beta", type=float, default=0.0)
        task.add_argument("--seed", type=int, default=42)
    speed.set_defaults(sides=["trl:8", "loratune"], batch=2, steps=2, new_tokens=64, learning_rate=1e-5)
    learn.set_defaults(sides=["untrained", "trl", "loratune"], batch=3, steps=18, new_tokens=10, learning_rate=3e-4)
    return parser.parse_args()


if __name__ == "__main__":
    if sys.argv[1:] == ["--child"]:
        sys.exit(child(json.load(sys.stdin)))
    main(read_options())
