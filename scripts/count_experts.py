"""What the third step of a published mixture of experts costs on stand-in cards. These are counts, never times.

    STANDIN_MIB=12288 tests/standin/run --sizes 1xRTX4090 python scripts/count_experts.py gpt-oss-20b 1x2048
    tests/standin/run --sizes 1xRTX4090 python scripts/count_experts.py qwen3-30b-a3b 1x2048 quantization=nf4

The weights are holes in a file, in the format in which the model is published. Which experts a token takes changes no
count: the grouped kernels' launches and buffers depend only on how many it takes.
"""

import argparse
import json
import math
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
import yaml
from check_plan_memory import reading_no_weights
from count_work import Counted, StepCounter
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from loratune import FineTuner
from loratune.system import hardware
from loratune.system.sizes import GB

MODELS = {
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "head_dim": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "vocab_size": 151936,
    },
}
ITEM_BYTES = {"BF16": 2, "U8": 1}


def stored_tensors(config: PreTrainedConfig) -> dict[str, tuple[str, list[int]]]:
    """Each key's dtype and shape."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    tensors = {}
    for name, weight in model.named_parameters():
        if hasattr(config, "quantization_config") and weight.ndim == 3:
            experts, columns, rows = weight.shape
            tensors[f"{name}_blocks"] = "U8", [experts, rows, columns // 32, 16]
            tensors[f"{name}_scales"] = "U8", [experts, rows, columns // 32]
        else:
            tensors[name] = "BF16", list(weight.shape)
    return tensors


def write_hollow(config: PreTrainedConfig, folder: Path) -> None:
    header = {}
    end = 0
    for name, (dtype, shape) in stored_tensors(config).items():
        start = end
        end += math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    config.save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def count(folder: Path, options: argparse.Namespace) -> None:
    sizes = MODELS[options.model] | ({"num_hidden_layers": options.layers} if options.layers else {})
    write_hollow(AutoConfig.for_model(**sizes, dtype="bfloat16"), folder)

    batch_size, length = map(int, options.size.split("x"))
    rows = [{"input_ids": ids} for ids in torch.randint(100, 30000, (batch_size, length)).tolist()]
    pairs = (setting.split("=", 1) for setting in options.settings)
    keys = {"batch_size": batch_size, "max_length": length, "max_steps": 5000, "sample_replies": 0}
    keys |= {key: yaml.safe_load(value) for key, value in pairs}
    os.environ["LORATUNE_KERNELS"] = "unchecked"  # nothing is computed, so nothing can be compared or timed
    tuner = FineTuner(str(folder), output_dir=folder / "out", **keys)
    with mock.patch.object(hardware, "_host_bytes", return_value=options.ram * GB):
        print(tuner.plan(), flush=True)  # the self-check has to read its own weights, so it goes first
        with reading_no_weights(), suppress(Counted):
            tuner.train(rows, on_step=StepCounter(batch_size * length))
    reserved = round(torch.cuda.max_memory_reserved() / GB, 2)
    print(json.dumps({"reserved_gib": reserved, "times_out_of_memory": torch.cuda.memory_stats()["num_ooms"]}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("size", help="a step's rows x their length, such as 2x2048")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--ram", type=int, default=64, help="in GB")
    with tempfile.TemporaryDirectory() as scratch:
        count(Path(scratch), parser.parse_args())
