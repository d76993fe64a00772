"""`modules_to_save`: trained fp32 copies of an embedding, a head or norms, as PEFT makes them.

The frozen original stays, so the base model is still at hand with the adapters off.
"""

from typing import Any

import torch
from torch import Tensor, nn

from loratune.errors import InputError
from loratune.model.modules import FrozenEmbedding, FrozenLinear, LoraSettings, TrainedCopy
from loratune.weights.layout import Layout


class CopiedNorm(nn.Module):
    """Runs the model's own norm on the trained values, in the dtype of the frozen ones."""

    def __init__(self, original: nn.Module, lora: LoraSettings) -> None:
        super().__init__()
        self.original = original
        self.lora = lora
        frozen = dict(original.named_parameters())
        self.copy = TrainedCopy(frozen["weight"].shape, "bias" in frozen)

    def _values(self) -> dict[str, Tensor]:
        frozen: dict[str, Tensor] = dict(self.original.named_parameters())
        if not self.lora.enabled:
            return frozen
        return {name: trained.to(frozen[name].dtype) for name, trained in self.copy.named_parameters()}

    @property
    def weight(self) -> Tensor:
        """For the few models that read it themselves."""
        return self._values()["weight"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return torch.func.functional_call(self.original, self._values(), args, kwargs)


def _holds_only_weight_and_bias(name: str, layout: Layout) -> bool:
    """PEFT would copy and train all else that the module holds, too."""
    own = {tensor.removeprefix(f"{name}.") for tensor in layout.tensors if tensor.startswith(f"{name}.")}
    return own - {"bias"} == {"weight"}


def copyable_modules(model: Any, layout: Layout) -> dict[str, nn.Module]:
    """A converted model's embedding, head and norms, by name."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    found = {}
    for name, module in model.named_modules():
        is_table = isinstance(module, FrozenEmbedding | FrozenLinear) and module in tables
        is_norm = "Norm" in type(module).__name__ and not layout.tied_names(f"{name}.weight")
        if (is_table or is_norm) and _holds_only_weight_and_bias(name, layout):
            found[name] = module
    return found


def add_copy(model: Any, name: str, lora: LoraSettings) -> None:
    """Tied tables get a copy each, and so come apart."""
    module = model.get_submodule(name)
    if isinstance(module, FrozenEmbedding | FrozenLinear):
        shape = module.frozen.format.rows, module.frozen.format.columns
        module.copy = TrainedCopy(shape, isinstance(module, FrozenLinear) and module.bias is not None)
    else:
        model.set_submodule(name, CopiedNorm(module, lora))


def keep_tables_tied(model: Any) -> None:
    """For `ensure_weight_tying`: where the base's embedding and head are one tensor, they share one copy."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    are_ours = isinstance(embedding, FrozenEmbedding) and isinstance(head, FrozenLinear)
    if not are_ours or embedding.frozen is not head.frozen:
        return
    has_lora = embedding.lora_A is not None or head.lora_A is not None
    if has_lora or head.bias is not None:
        raise InputError(
            "`ensure_weight_tying` is for an embedding and a head with no bias that are in `modules_to_save`, and not "
            "in `target_modules`. Remove it to train them apart."
        )
    embedding.copy = head.copy = embedding.copy or head.copy
