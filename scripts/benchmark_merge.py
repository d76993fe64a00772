"""Peak memory and time of `loratune merge`, with a random adapter on every linear layer. The result is then deleted.

python scripts/benchmark_merge.py MODEL_FOLDER   # scripts/random_model.py writes one of a real shape
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from loratune.config import make_config, to_yaml
from loratune.model.adapters import WEIGHTS_FILE
from loratune.runs.record import FORMAT
from loratune.system.sizes import format_size
from loratune.weights.shards import index_shards


def write_run(folder: Path, model: Path, rank: int) -> None:
    tensors = {}
    for name, stored in index_shards(sorted(model.glob("*.safetensors"))).items():
        if name.endswith("_proj.weight"):
            prefix = f"base_model.model.{name.removesuffix('.weight')}"
            rows, columns = stored.shape
            tensors[f"{prefix}.lora_A.weight"] = 0.02 * torch.randn(rank, columns)
            tensors[f"{prefix}.lora_B.weight"] = 0.02 * torch.randn(rows, rank)
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 32}))
    (folder / "loratune.yaml").write_text(to_yaml(make_config({"model": model, "lora_r": rank})))
    (folder / "run.json").write_text(json.dumps({"format": FORMAT, "contents": {}, "finished": True}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rank", type=int, default=16)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.model.resolve().parent) as scratch:
        run = Path(scratch)
        write_run(run, arguments.model, arguments.rank)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "loratune", "merge", run, run / "merged"], check=True)
        seconds = time.perf_counter() - start
        size = sum(path.stat().st_size for path in (run / "merged").iterdir())
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"Wrote {format_size(size)} in {seconds:.0f} s. Peak resident memory: {format_size(peak)}.")


if __name__ == "__main__":
    main()
