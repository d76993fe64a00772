"""Prove loratune on this machine's GPUs: offline, in under ten minutes, into one JSON file.

    python scripts/gpu_check.py [--out gpu_check.json] [--only speed]
    python scripts/gpu_check.py --tiny [--device cuda]      # the same code with toy models, by default on the CPU

The most telling parts come first. One that fails, crashes or hangs does not stop the others. gpu_parts/ has their code.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpu_parts.bench import Bench, Result
from gpu_parts.worker import Part, Worker

ROOT = str(Path(__file__).resolve().parents[1])
sys.path.insert(0, ROOT)  # the checkout need not be installed
STAND_INS = str(Path(ROOT, "scripts", "gpu_parts", "stand_ins"))

# A figure of one part, over that of another.
RATIOS = {
    "half over peft": ("tokens_per_second", "speed half", "speed peft"),
    "half over unsloth": ("tokens_per_second", "speed half", "speed unsloth"),
    "int8 over half": ("tokens_per_second", "speed int8", "speed half"),
    "fp8 over half": ("tokens_per_second", "speed fp8", "speed half"),
    "nf4 over half": ("tokens_per_second", "speed nf4", "speed half"),
    "int4 over half": ("tokens_per_second", "speed published int4", "speed half"),
    "offload over half": ("tokens_per_second", "speed offload", "speed half"),
    "ddp over one card": ("tokens_per_second", "speed ddp", "speed half"),
    "fsdp over one card": ("tokens_per_second", "speed fsdp", "speed half"),
    "device_map over one card": ("tokens_per_second", "speed device_map", "speed half"),
    "one reply over peft": ("written_per_second_for_one", "speed generation", "speed peft"),
    "many replies over peft": ("written_per_second_for_many", "speed generation", "speed peft"),
}


def parity(function: str = "supervised", needs: str | None = None, **options: Any) -> Part:
    return Part(f"gpu_parts.parity:{function}", options, needs=needs)


def speed(function: str = "supervised", needs: str | None = None, **options: Any) -> Part:
    return Part(f"gpu_parts.speed:{function}", options, needs=needs)


def kernels(*formats: str, needs: str | None = None, dtype: str | None = None) -> Part:
    return Part("gpu_parts.machine:kernels", {"formats": formats, "dtype": dtype}, needs=needs)


def parts(bench: Bench) -> dict[str, Part]:
    """Every part by its name, in the order in which they run. Those that share a large model stand together."""
    several = ("ddp", "fsdp", "device_map") if bench.devices > 1 else ()
    all_cards = {"devices": bench.devices}
    return {
        "machine": Part("gpu_parts.machine:findings"),
        "parity half": parity(),
        "speed half": speed(),
        "speed peft": speed("peft"),
        "kernels": kernels("int8", "fp8"),
        "parity int8": parity(quantization="int8"),
        "speed int8": speed(quantization="int8"),
        "parity fp8": parity(quantization="fp8"),
        "speed fp8": speed(quantization="fp8"),
        # Whether the rest is right.
        "parity offload": parity(strategy="offload", quantization="int8", **all_cards),
        "parity long row": parity(long_row=True),
        "parity generation": parity("generation"),
        "parity dpo": parity("dpo"),
        "parity grpo": parity("grpo"),
        "parity experts": parity(experts=True),
        "parity published mxfp4 experts": parity(published="mxfp4", experts=True),
        "parity published int4": parity(published="int4"),
        "parity nf4": parity(quantization="nf4", needs="bitsandbytes"),
        **{f"parity {name}": parity(strategy=name, quantization="int8", **all_cards) for name in several},
        # How fast it is.
        "speed generation": speed("generation"),
        "speed long row": speed("long_row"),
        "speed offload": speed("offload"),
        "speed dpo": speed("dpo"),
        "speed grpo": speed("grpo"),
        **{f"speed {name}": speed(strategy=name, **all_cards) for name in several},
        "speed nf4": speed(quantization="nf4", needs="bitsandbytes"),
        "speed unsloth": Part("gpu_parts.unsloth_speed:supervised", alone=True, needs="unsloth"),
        "speed experts": speed("experts"),
        "speed published int4": speed(published="int4"),
        # Variants of what has run.
        "parity fp32": parity(dtype="fp32"),
        "parity generation in int4": parity("generation", published="int4"),
        "parity generation in nf4": parity("generation", quantization="nf4", needs="bitsandbytes"),
        **{f"parity {name} in torch": parity("without_kernels", quantization=name) for name in ("int8", "fp8")},
        **{f"parity published {name}": parity(published=name) for name in ("fp8", "nvfp4")},
        "kernels of published formats": kernels("e4m3-g32", "int4-g32", "mxfp4-g32", "nvfp4-g16"),
        "kernels of nf4": kernels("nf4", needs="bitsandbytes"),
        "kernels in fp16": kernels("int8", "fp8", dtype="fp16"),
    }


def summary(results: dict[str, Result]) -> Result:
    """The figures of the parts that have run, side by side."""

    def of_each(key: str) -> dict[str, float]:
        return {name: result[key] for name, result in results.items() if result.get(key)}

    ratios = {}
    for name, (key, ours, base) in RATIOS.items():
        figures = of_each(key)
        if ours in figures and base in figures:
            ratios[name] = figures[ours] / figures[base]
    return {"speed_ratios": ratios} | {key: of_each(key) for key in ("estimated_over_measured", "planned_over_peak")}


def one_line(name: str, result: Result) -> str:
    line = f"{name}: {result.get('error') or ('ok' if result['ok'] else 'FAILED')}"
    if "errors" in result:
        line += f", with the update off by {result['errors']['update']:.2%}"
    if result.get("tokens_per_second"):
        line += f", {result['tokens_per_second']:,.0f} tokens/s"
    if "written_per_second_for_one" in result:
        line += f", writes {result['written_per_second_for_one']:,.0f} tokens/s for one prompt"
    if "estimated_over_measured" in result:
        line += f", estimated at {result['estimated_over_measured']:.2f}x its time"
    return f"{line} ({result.get('seconds', 0):g} s)"


def run_parts(chosen: dict[str, Part], bench: Bench, minutes: float, out: Path) -> bool:
    """Whether all passed. The file is written after each, so an interrupted check leaves what it had."""
    deadline = time.monotonic() + 60 * minutes
    longest_part = 60 * minutes / 3
    left_out = {name: part.needs for name, part in chosen.items() if part.needs and not find_spec(part.needs)}
    for name, library in left_out.items():
        print(f"{name}: left out, since {library} is not installed")
    chosen = {name: part for name, part in chosen.items() if name not in left_out}

    results: dict[str, Result] = {}
    ok = False
    with closing(Worker()) as worker:
        for name, part in chosen.items():
            results[name] = worker.run(part, bench, min(deadline - time.monotonic(), longest_part))
            print(one_line(name, results[name]), flush=True)
            ok = len(results) == len(chosen) and all(result["ok"] for result in results.values())
            head = {"version": 2, "device": bench.device, "ok": ok, "left_out_for_lack_of": left_out}
            out.write_text(json.dumps(head | summary(results) | {"parts": results}, indent=2))
    print(json.dumps(summary(results), indent=2))
    failed = [name for name, result in results.items() if not result["ok"]]
    print(f"Failed or not reached: {', '.join(failed)}." if failed else "All passed.", f"{out} has the details.")
    return ok


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--tiny", action="store_true", help="run with toy models")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, or cpu with --tiny")
    parser.add_argument("--only", action="append", help="run the parts whose names start with this; may be repeated")
    parser.add_argument("--devices", type=int, help="default: every card, or 1 on the CPU")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time allowed for all parts")
    parser.add_argument("--scratch", help="a folder with 20 GB free; default: the temporary folder")
    return parser


def count_cards() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def prepare_environment(device: str) -> None:
    """For the processes that run the parts, and for the ranks that those start."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if device == "cpu":
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    for library in sorted(Path(STAND_INS).glob("*.py")):  # those that every part needs, and a torch image may lack
        if not find_spec(library.stem):
            print(f"{library.stem} is not installed, so a stand-in takes its place.")
    sys.path.append(STAND_INS)  # last, so that an installed library comes first


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    device = args.device or ("cpu" if args.tiny else "cuda")
    if device == "cpu" and not args.tiny:
        parser.error("the CPU runs only the toy models. Add --tiny.")
    prepare_environment(device)
    devices = count_cards() if device == "cuda" else 1
    if not devices:
        parser.error("torch sees no GPU. `loratune doctor` says why, and --tiny runs on the CPU.")

    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        bench = Bench(Path(folder).absolute(), args.tiny, args.devices or devices, device)
        prefixes = tuple(args.only or [""])
        chosen = {name: part for name, part in parts(bench).items() if name.startswith(prefixes)}
        if not chosen:
            parser.error(f"--only matches none of: {', '.join(parts(bench))}")
        args.out.parent.mkdir(parents=True, exist_ok=True)
        return 0 if run_parts(chosen, bench, args.minutes, args.out) else 1


if __name__ == "__main__":
    sys.exit(main())
