"""New tokens a second beside transformers + PEFT's `generate`, each in its own process, on the same prompts.

    python scripts/benchmark_generate.py gsm8k.jsonl
    python scripts/benchmark_generate.py gsm8k.jsonl --sides peft:32 loratune --temperature 1 --samples 8 --prompts 8

The file has a `question` on each line. Both sides use one rank-16 adapter on every linear layer, and end a reply at
the end token or the limit. The time is that of all replies, prompts included, after loading and a short warm-up.
transformers gets the prompts sorted by length, which spares it padding.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark import GB, SMALL, best_dtype


def save_adapter(model: str, folder: str) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.002)
    adapted.save_pretrained(folder)


def loratune_side(job: dict):
    from loratune import FineTuner
    from loratune.generate.replies import ReplyGenerator

    tuner = FineTuner(job["model"], adapter=job["adapter"], devices=1)
    replies = []
    make_replies = ReplyGenerator.replies

    def keep_replies(*args, **kwargs):  # `generate` returns texts, and their tokens are what is counted
        replies[:] = make_replies(*args, **kwargs)
        return replies

    ReplyGenerator.replies = keep_replies

    def generate(questions: list[str], new_tokens: int) -> list[list[int]]:
        tuner.generate(questions, max_new_tokens=new_tokens, temperature=job["temperature"], n=job["samples"], seed=0)
        return [reply.ids for reply in replies]

    return generate


def peft_side(job: dict):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from loratune.placement.memory import NEVER, set_malloc_thresholds

    set_malloc_thresholds(GB, NEVER)  # as loratune does for itself
    device, dtype = best_dtype()
    base = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype, device_map={"": device})
    model = PeftModel.from_pretrained(base, job["adapter"])
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    sampling = {"do_sample": True, "temperature": job["temperature"], "top_k": 0} if job["temperature"] else {}
    batch_size = int(job["side"].partition(":")[2])

    def until_the_end(ids: list[int]) -> list[int]:
        return ids[: ids.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in ids else ids

    def generate(questions: list[str], new_tokens: int) -> list[list[int]]:
        chats = [[{"role": "user", "content": text}] for text in questions for _ in range(job["samples"])]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        replies = {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            inputs = tokenizer.pad({"input_ids": [prompts[index] for index in batch]}, return_tensors="pt").to(device)
            with torch.inference_mode():
                output = model.generate(**inputs, max_new_tokens=new_tokens, **sampling)
            new_ids = output[:, inputs["input_ids"].shape[1] :].tolist()
            replies.update(zip(batch, map(until_the_end, new_ids), strict=True))
        return [replies[index] for index in range(len(prompts))]

    return generate


def child(job: dict) -> None:
    from loratune.placement.memory import peak_resident_bytes

    generate = loratune_side(job) if job["side"] == "loratune" else peft_side(job)
    generate(job["questions"][:1], 2)
    start = time.perf_counter()
    replies = generate(job["questions"], job["new_tokens"])
    seconds = time.perf_counter() - start
    print(json.dumps({"replies": replies, "seconds": seconds, "peak_bytes": peak_resident_bytes()}))


def main(options: argparse.Namespace) -> None:
    lines = Path(options.dataset).read_text().splitlines()[: options.prompts]
    first_replies = None
    with tempfile.TemporaryDirectory() as adapter:
        save_adapter(options.model, adapter)
        for side in options.sides:
            job = vars(options) | {"side": side, "adapter": adapter}
            job["questions"] = [json.loads(line)["question"] for line in lines]
            command = [sys.executable, __file__, "--child"]
            done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{side} failed:\n{done.stderr[-2000:]}")
            result = json.loads(done.stdout.splitlines()[-1])

            replies = result["replies"]
            first_replies = first_replies or replies
            new_tokens = sum(map(len, replies))
            figures = {
                "side": side,
                "new_tokens": new_tokens,
                "tokens_a_second": round(new_tokens / result["seconds"], 1),
                "peak_gb": round(result["peak_bytes"] / GB, 2),
            }
            if not options.temperature:
                pairs = zip(replies, first_replies, strict=True)
                figures["same_replies_as_the_first_side"] = sum(own == first for own, first in pairs)
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--child"]:
        sys.exit(child(json.load(sys.stdin)))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--model", default=SMALL)
    sides = ["loratune", "peft:16", "peft:32", "peft:64"]
    parser.add_argument("--sides", nargs="+", default=sides, help="peft:N has batches of N")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--samples", type=int, default=1, help="for each prompt")
    parser.add_argument("--new-tokens", type=int, default=256, help="the limit on a reply")
    parser.add_argument("--temperature", type=float, default=0.0)
    main(parser.parse_args())
