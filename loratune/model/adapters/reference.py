"""The model as its run began, without a second model: the same frozen weights, under the adapters' first values."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from loratune.model.adapters import initialize, load_adapter
from loratune.model.network import Network
from loratune.system.pinning import to_device
from loratune.weights.checkpoint import Weights


@contextmanager
def _with_values(network: Network, values: list[Tensor]) -> Iterator[None]:
    """The adapters stay the same objects, since the optimizer and DDP hold them.

    Between steps their gradients' memory is idle, so the values go there and take no more of the device.
    """
    adapters = network.adapters()
    own = [adapter.data for adapter in adapters]
    try:
        for adapter, value in zip(adapters, values, strict=True):
            on_device = to_device(value, adapter.device)
            adapter.data = on_device if adapter.grad is None else adapter.grad.copy_(on_device)
        yield
    finally:
        for adapter, value in zip(adapters, own, strict=True):
            adapter.data = value


class Reference:
    """`adapter` is the one that the run started from, if any. Its values are kept on the host."""

    def __init__(self, network: Network, weights: Weights, adapter: str | None) -> None:
        self._network = network
        self._weights = weights
        self._adapter = adapter
        # A new adapter adds nothing, but new tokens' rows are not the base's, nor DoRA's norms a quantized base's.
        self._is_the_base = not (adapter or network.spec.new_token_ids or network.lora.dora)
        self._values: list[Tensor] | None = None

    def read(self) -> None:
        """Read the first values, unless that is done or there are none."""
        if self._is_the_base or self._values is not None:
            return
        network = self._network
        with _with_values(network, [torch.zeros(adapter.shape) for adapter in network.adapters()]):
            initialize(network, self._weights)
            if self._adapter:
                load_adapter(network, self._adapter)
            self._values = [adapter.detach().to("cpu", copy=True) for adapter in network.adapters()]

    @contextmanager
    def in_place_of_the_model(self) -> Iterator[None]:
        """For passes without a gradient."""
        self.read()
        lora = self._network.lora
        was_enabled = lora.enabled
        lora.enabled = self._values is not None
        try:
            with nullcontext() if self._values is None else _with_values(self._network, self._values):
                yield
        finally:
            lora.enabled = was_enabled
