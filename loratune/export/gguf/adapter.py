"""A PEFT adapter as a GGUF LoRA: the same matrices, under llama.cpp's names and in its order."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from loratune.errors import InputError
from loratune.export.gguf.families import FAMILIES, Family, Order, Target
from loratune.model.adapters import CONFIG_FILE, read_adapter
from loratune.model.adapters.settings import refuse_unsupported
from loratune.model.spec import ModelSpec
from loratune.weights.source import read_json

MERGE_INSTEAD = (
    "Write the whole model with `loratune merge`, and convert that with llama.cpp's convert_hf_to_gguf.py instead."
)

_MATRIX = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
# A text-only class, a multimodal one, and a multimodal one as older versions of transformers named it.
_IN_LAYER = re.compile(r"(?:model|model\.language_model|language_model\.model)\.layers\.(?P<layer>\d+)\.(?P<name>.+)")
_HEADS = ("lm_head", "language_model.lm_head")

# Keys of adapter_config.json that the format has no place for.
_SETTINGS_NOT_HELD = {
    "use_dora": "DoRA's magnitudes",
    "trainable_token_indices": "the rows of new tokens",
    "modules_to_save": "the whole modules of `modules_to_save`",
    "target_parameters": "factors for stacked experts or a router (`freeze_experts: true` trains without them)",
}


@dataclass(frozen=True)
class GgufAdapter:
    """llama.cpp adds `alpha / rank * B @ A` to each weight that `tensors` has an A and a B for."""

    family: Family
    rank: int
    alpha: float
    tensors: dict[str, Tensor]

    def write(self, path: Path) -> None:
        import gguf

        writer = gguf.GGUFWriter(path, self.family.architecture)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, self.alpha)
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor.float().contiguous().numpy())
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _cannot_hold(what: str) -> InputError:
    return InputError(f"A GGUF adapter cannot hold {what}, which this adapter has. {MERGE_INSTEAD}")


def _family_of(spec: ModelSpec) -> Family:
    model_type = spec.model_config.model_type
    family = FAMILIES.get(model_type.removesuffix("_text"))
    if family is None:
        raise InputError(
            f"{spec.config.model} is of type {model_type}, and loratune writes GGUF adapters only for "
            f"{', '.join(FAMILIES)}. {MERGE_INSTEAD}"
        )
    return family


def _find_target(module: str, family: Family, spec: ModelSpec) -> tuple[str, Target]:
    """The name of the module's weight in the base's GGUF file, and how it is laid out there."""
    if module in _HEADS:
        if getattr(spec.model_config, "tie_word_embeddings", False):
            raise _cannot_hold("a change to a head that is tied to the embedding")
        return "output.weight", Target("output")
    place = _IN_LAYER.fullmatch(module)
    if place is None or place["name"] not in family.targets:
        raise InputError(
            f"This adapter changes {module}, which loratune cannot put into a GGUF adapter. {MERGE_INSTEAD} "
            "Or train again with `target_modules` that leave it out."
        )
    if int(place["layer"]) >= spec.text_config.num_hidden_layers:
        raise _does_not_fit(module, spec)
    target = family.targets[place["name"]]
    return f"blk.{place['layer']}.{target.name}.weight", target


def _does_not_fit(module: str, spec: ModelSpec) -> InputError:
    return InputError(
        f"The adapter does not fit {module} of {spec.config.model}. Use the `model` that it was trained with."
    )


def _reordered(matrix: Tensor, dimension: int, order: Order | None, module: str, spec: ModelSpec) -> Tensor:
    if order is None:
        return matrix
    indices = order(spec.text_config)
    if len(indices) != matrix.shape[dimension]:
        raise _does_not_fit(module, spec)
    return matrix.index_select(dimension, indices)


def convert_adapter(spec: ModelSpec, folder: Path) -> GgufAdapter:
    """The PEFT adapter in `folder`. Refuses one that llama.cpp would apply differently. Reads no base weights."""
    family = _family_of(spec)
    settings = read_json(folder / CONFIG_FILE)
    refuse_unsupported(str(folder), settings)
    for key, what in _SETTINGS_NOT_HELD.items():
        if settings.get(key):
            raise _cannot_hold(what)

    tensors = {}
    for key, matrix in read_adapter(str(folder)).items():
        parts = _MATRIX.fullmatch(key)
        if parts is None:
            raise _cannot_hold(key)
        module = parts["module"]
        name, target = _find_target(module, family, spec)
        if parts["side"] == "A":  # [rank, inputs]
            tensors[f"{name}.lora_a"] = _reordered(matrix, 1, target.columns, module, spec)
        else:  # [outputs, rank]
            tensors[f"{name}.lora_b"] = _reordered(matrix, 0, target.rows, module, spec)
    if not tensors:
        raise InputError(f"The adapter in {folder} holds no weights. Copy it again, or train again.")

    rank = settings["r"]
    alpha = settings["lora_alpha"]
    if settings.get("use_rslora"):  # its scale is alpha / sqrt(rank)
        alpha *= math.sqrt(rank)
    return GgufAdapter(family, rank, alpha, tensors)
