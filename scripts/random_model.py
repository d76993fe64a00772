"""Write a Llama of a real shape with random weights, in shards of about 10 GB, for benchmarks."""

import argparse
import json
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from loratune.weights.shards import raw_bytes

# hidden, layers, heads, key-value heads, intermediate, vocabulary
SHAPES = {
    "7b": (4096, 32, 32, 32, 11008, 32000),
    "8b": (4096, 32, 32, 8, 14336, 128256),
    "70b": (8192, 80, 64, 8, 28672, 32000),
}
# A few layers, with the vocabulary cut in the same proportion, so that the head keeps its share of the work.
OTHER_FAMILIES = {
    "qwen3.5": {  # Qwen3.5-0.8B's widths: three layers of the gated delta rule, then one of attention
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "vocab_size": 41472,
        "tie_word_embeddings": True,
    },
    "qwen3-moe": {  # Qwen3-30B-A3B at half its widths, and so with half that vocabulary
        "model_type": "qwen3_moe",
        "num_hidden_layers": 2,
        "hidden_size": 1024,
        "moe_intermediate_size": 384,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "vocab_size": 3200,
    },
}
_SHARD_BYTES = 10**10
_POOL = 2**23  # random values
_NAMES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.uint8: "U8"}


def llama_config(shape: str, layers: int | None = None, positions: int = 4096) -> LlamaConfig:
    hidden, depth, heads, kv_heads, intermediate, vocab = SHAPES[shape]
    return LlamaConfig(
        hidden_size=hidden,
        num_hidden_layers=layers or depth,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=intermediate,
        vocab_size=vocab,
        max_position_embeddings=positions,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )


def random_rows(count: int, length: int) -> list[dict]:
    """Rows of token ids that every shape's vocabulary has."""
    ids = torch.randint(100, 30000, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row} for row in ids.tolist()]


class Entry(NamedTuple):
    """One tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    values: torch.Tensor  # its own if they have its shape, else a pool to draw them from

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.values.itemsize

    def tensor(self) -> torch.Tensor:
        """Random stretches of the pool, since drawing 70 billion numbers would take an hour."""
        if self.values.shape == self.shape:
            return self.values
        out = torch.empty(math.prod(self.shape), dtype=self.values.dtype)
        for part in out.split(_POOL // 2):
            start = int(torch.randint(_POOL // 2, ()))
            part.copy_(self.values[start : start + len(part)])
        return out.view(self.shape)


@cache
def _nf4_pools() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Packed codes, their scales, and the table of the 16 values."""
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(0.015 * torch.randn(2 * _POOL), quant_type="nf4")
    return codes.flatten(), state.absmax.repeat(32), state.code


def _nf4_entries(name: str, shape: tuple[int, ...]) -> list[Entry]:
    """One matrix, as bitsandbytes stores it."""
    codes, scales, table = _nf4_pools()
    about = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": shape}
    text = torch.tensor(list(json.dumps(about).encode()), dtype=torch.uint8)
    return [
        Entry(name, (math.prod(shape) // 2, 1), codes),
        Entry(f"{name}.absmax", (math.prod(shape) // 64,), scales),
        Entry(f"{name}.quant_map", (16,), table),
        Entry(f"{name}.quant_state.bitsandbytes__nf4", tuple(text.shape), text),
    ]


def _entries(config: LlamaConfig, nf4: bool) -> list[Entry]:
    pool = (0.015 * torch.randn(_POOL)).bfloat16()
    with torch.device("meta"):
        shapes = {name: tuple(weight.shape) for name, weight in LlamaForCausalLM(config).state_dict().items()}
    entries = []
    for name, shape in shapes.items():
        if len(shape) == 1:
            entries.append(Entry(name, shape, torch.ones(shape, dtype=torch.bfloat16)))
        elif nf4 and "proj" in name:
            entries += _nf4_entries(name, shape)
        else:
            entries.append(Entry(name, shape, pool))
    return entries


def _shards(entries: list[Entry]) -> list[list[Entry]]:
    shards = [[]]
    for entry in entries:
        if sum(own.nbytes for own in shards[-1]) + entry.nbytes > _SHARD_BYTES:
            shards.append([])
        shards[-1].append(entry)
    return shards


def _write_shard(path: Path, entries: list[Entry]) -> None:
    if path.suffix == ".bin":
        torch.save({entry.name: entry.tensor() for entry in entries}, path)
        return
    # safetensors' own writer wants the whole shard in memory.
    header = {"__metadata__": {"format": "pt"}}
    offset = 0
    for entry in entries:
        offsets = [offset, offset + entry.nbytes]
        header[entry.name] = {"dtype": _NAMES[entry.values.dtype], "shape": entry.shape, "data_offsets": offsets}
        offset += entry.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in entries:
            file.write(raw_bytes(entry.tensor()))


def write_model(folder: Path, config: LlamaConfig, form: str = "safetensors") -> Path:
    """`form` is safetensors, bin or nf4. A folder that is there already is kept."""
    stem, suffix = ("pytorch_model", "bin") if form == "bin" else ("model", "safetensors")
    index = folder / f"{stem}.{suffix}.index.json"
    if index.exists():
        return folder
    torch.manual_seed(0)
    shards = _shards(_entries(config, form == "nf4"))
    if form == "nf4":
        config.quantization_config = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
        }
    config.save_pretrained(folder)
    files = {f"{stem}-{number + 1:05}-of-{len(shards):05}.{suffix}": shard for number, shard in enumerate(shards)}
    for name, shard in files.items():
        _write_shard(folder / name, shard)
    weight_map = {entry.name: name for name, shard in files.items() for entry in shard}
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def write_other_family(folder: Path, name: str) -> Path:
    """With transformers' own initial weights, which keep decays and routers in their usual ranges."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**OTHER_FAMILIES[name]))
    model.bfloat16().save_pretrained(folder)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--positions", type=int, default=4096)
    parser.add_argument("--form", choices=("safetensors", "bin", "nf4"), default="safetensors")
    arguments = parser.parse_args()
    write_model(arguments.folder, llama_config(arguments.shape, arguments.layers, arguments.positions), arguments.form)
