"""A unit is what a placement moves: a decoder layer, the embedding, the head, or the rest of the model.

Its frozen matrices lie in one run of bytes, so it is one copy, one file read or one all-gather, in any format.
Its small tensors (norms, biases, routers) and its adapters stay on its compute device.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from loratune.kernels.matrix import Matrix
from loratune.model.modules import Slot


@dataclass(eq=False)
class Unit:
    name: str
    slots: list[Slot] = field(default_factory=list)
    modules: dict[str, nn.Module] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(slot.format.nbytes for slot in self.slots)

    def views(self, raw: Tensor) -> Iterator[tuple[Slot, Matrix]]:
        offset = 0
        for slot in self.slots:
            yield slot, slot.format.view(raw[offset:])
            offset += slot.format.nbytes

    def bind(self, raw: Tensor) -> None:
        for slot, matrix in self.views(raw):
            slot.bound = matrix

    def unbind(self) -> None:
        for slot in self.slots:
            slot.bound = None

    def small_tensors(self) -> Iterator[tuple[str, nn.Module, Tensor]]:
        for prefix, module in self.modules.items():
            for named in (module.named_parameters, module.named_buffers):
                for name, tensor in list(named(prefix, recurse=False, remove_duplicate=False)):
                    yield name, module, tensor

    def materialize(self, value: Callable[[str, nn.Module, Tensor], Tensor], device: torch.device) -> None:
        for name, module, empty in self.small_tensors():
            tensor = value(name, module, empty).to(device)
            tensor = nn.Parameter(tensor, empty.requires_grad) if isinstance(empty, nn.Parameter) else tensor
            setattr(module, name.rpartition(".")[2], tensor)
