"""The planner's estimate of a step, beside a measured step on this machine or beside others' published figures.

python scripts/check_estimate.py measured MODEL ROWSxLENGTH [key=value ...]    MODEL may be `7b-width`
python scripts/check_estimate.py published
"""

import statistics
import sys
import tempfile
from pathlib import Path

from random_model import llama_config, random_rows, write_model

from loratune import FineTuner
from loratune.config import parse_overrides

# Shape, quantization, cards, rows and their length, strategy. The sources state other lengths and batches, or none.
PUBLISHED_SETUPS = [
    ("8b", "none", "1xRTX4090", 2, 2048, "auto"),
    ("8b", "nf4", "1xRTX4090", 2, 2048, "auto"),
    ("8b", "none", "1xH100", 16, 2048, "auto"),
    ("70b", "none", "8xA100-80GB", 16, 2048, "auto"),
    ("70b", "none", "8xH100", 16, 2048, "auto"),
    ("70b", "nf4", "4xRTX4090", 16, 512, "fsdp"),
    ("70b", "nf4", "4xRTX4090", 16, 512, "auto"),
]


def measured(folder: Path, model: str, size: str, *settings: str) -> None:
    """The median of three steps, after one that warms up."""
    count, length = map(int, size.split("x"))
    if model == "7b-width":
        model = str(write_model(folder / "model", llama_config("7b", layers=2)))
    rows = random_rows(count, length)
    keys = parse_overrides(settings)
    tuner = FineTuner(model, dataset=rows, batch_size=count, max_steps=4, output_dir=folder / "out", **keys)
    plan = tuner.plan()
    seconds = []
    tuner.train(on_step=lambda metrics: seconds.append(metrics["seconds"]))
    step = statistics.median(seconds[1:])
    estimate = plan.estimated_step_seconds
    error = estimate / step - 1
    print(f"{plan.dtype}, {plan.quantization}: estimated {estimate:.2f} s, measured {step:.2f} ({error:+.0%})")


def published(folder: Path) -> None:
    for shape, quantization, gpus, count, length, strategy in PUBLISHED_SETUPS:
        llama_config(shape).save_pretrained(folder / shape)
        tuner = FineTuner(
            folder / shape, quantization=quantization, batch_size=count, max_length=length, strategy=strategy
        )
        plan = tuner.plan(gpus, "512GB")
        rate = count * length / plan.estimated_step_seconds
        print(f"{shape}, {quantization}, {gpus}, {count}x{length}: {plan.strategy}, {rate:,.0f} tokens a second in all")


if __name__ == "__main__":
    checks = {"measured": measured, "published": published}
    if len(sys.argv) < 2 or sys.argv[1] not in checks:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        checks[sys.argv[1]](Path(scratch), *sys.argv[2:])
