"""Checkpoints with random weights, written a tensor at a time, so that a model need not fit in any memory."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

from gpu_parts.bench import Bench
from gpu_parts.low_bit import FORMATS

_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
_SIZES = {
    "toy": (64, 96, 2, 4, 2, 16, 300),
    "small": (512, 1408, 8, 4, 2, 128, 4000),
    "8B": (4096, 14336, 32, 32, 8, 128, 128256),  # Llama 3's
    "30B wide": (2048, 768, 8, 32, 4, 128, 151936),  # 8 of Qwen3-30B-A3B's 48 layers: 11 GB
}
# In all, and for a token. Where each token meets every expert, rounding cannot change its choice.
_EXPERTS = {"toy": (2, 2), "small": (4, 4), "30B wide": (128, 8)}
_SMALL_SHAPES = ("toy", "small")
_END = "<end>"
_TEMPLATE = "{% for m in messages %}{{ m.content }} {{ eos_token + ' ' if m.role == 'assistant' else '' }}{% endfor %}"


def _config(shape: str, experts: bool) -> PreTrainedConfig:
    values = dict(zip(_FIELDS.split(), _SIZES[shape], strict=True))
    values |= {"max_position_embeddings": 2**17, "eos_token_id": 0, "bos_token_id": 1, "dtype": "bfloat16"}
    if not experts:
        return AutoConfig.for_model("llama", **values, architectures=["LlamaForCausalLM"])
    values["num_experts"], values["num_experts_per_tok"] = _EXPERTS[shape]
    values["moe_intermediate_size"] = values["intermediate_size"]
    return AutoConfig.for_model("qwen3_moe", **values, architectures=["Qwen3MoeForCausalLM"])


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Token 5 is the word "w5"."""
    vocabulary = {_END: 0} | {f"w{index}": index for index in range(1, size)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE)


def _shapes(config: PreTrainedConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """By key. Checkpoints have each expert's matrices apart, where the model stacks them."""
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    for name, weight in weights.items():
        if weight.ndim < 3:
            yield name, tuple(weight.shape)
            continue
        owner, _, stack = name.rpartition(".")
        projections = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        count, rows, columns = weight.shape
        for expert in range(count):
            for projection in projections:
                yield f"{owner}.{expert}.{projection}.weight", (rows // len(projections), columns)


def _random_weight(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    weight = torch.randn(shape, device=generator.device, generator=generator)
    if len(shape) == 1:  # a norm's
        return 1 + weight / 10
    return weight if "embed" in name else weight / shape[1] ** 0.5


def _stored(name: str, weight: Tensor, published: str | None, unpacked: bool) -> dict[str, Tensor]:
    if not published or not name.endswith("_proj.weight"):
        return {name: weight.bfloat16()}
    parts, floats = FORMATS[published].pack(weight)
    return {name: floats} if unpacked else {name.removesuffix("weight") + end: part for end, part in parts.items()}


def _write(path: Path, config: PreTrainedConfig, device: str, published: str | None, unpacked: bool) -> None:
    _tokenizer(config.vocab_size).save_pretrained(path)
    generator = torch.Generator(device).manual_seed(0)
    shards = {}
    for number, (name, shape) in enumerate(_shapes(config)):
        tensors = _stored(name, _random_weight(name, shape, generator), published, unpacked)
        shard = f"model-{number}.safetensors"
        save_file({key: tensor.contiguous().cpu() for key, tensor in tensors.items()}, path / shard, {"format": "pt"})
        shards |= dict.fromkeys(tensors, shard)
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    if published and not unpacked:
        config.quantization_config = FORMATS[published].settings
    config.save_pretrained(path)  # last: it marks the folder as whole


def model(bench: Bench, shape: str, experts: bool = False, published: str | None = None, unpacked: bool = False) -> str:
    """A Llama's folder, or with `experts` a Qwen3-MoE's. A large one replaces the large one before it on disk.

    It is `published` in one of the low-bit formats, or `unpacked` holds the floats that those codes stand for.
    """
    shape = "toy" if bench.tiny else shape
    shelf = bench.folder / ("small" if shape in _SMALL_SHAPES else "large")
    words = [shape, experts and "experts", published, published and unpacked and "unpacked"]
    path = shelf / " ".join(filter(None, words))
    if not (path / "config.json").exists():
        if shape not in _SMALL_SHAPES:
            shutil.rmtree(shelf, ignore_errors=True)
        _write(path, _config(shape, experts), bench.device, published, unpacked)
    return str(path)
