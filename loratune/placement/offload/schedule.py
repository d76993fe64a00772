"""Layer-major order: each layer sees all of a step's micro-batches while it is resident, forward and then backward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loratune.model.batch import Batch
from loratune.model.network import Network
from loratune.model.replay import Replay
from loratune.placement.offload.stash import Stash
from loratune.placement.offload.streamer import Streamer
from loratune.placement.protocol import backward, total


class LayerMajorStep:
    """Under no_grad it runs forward only. The stash holds inputs by (layer, micro-batch), gradients by micro-batch."""

    def __init__(self, model: Network, batches: Sequence[Batch], streamer: Streamer, stash: Stash) -> None:
        self._replays = [Replay(model, batch) for batch in batches]
        self._layers, self._recomputed = len(model.layers), model.recomputed_layers
        self._streamer, self._stash, self._training = streamer, stash, torch.is_grad_enabled()
        self._graphs: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # of the layers that are not recomputed
        self._trains_embedding = False

    def _embed(self, number: int) -> None:
        hidden = self._replays[number].embed()
        self._trains_embedding = hidden.requires_grad
        self._stash.put((0, number), hidden)

    def _run_layer(self, layer: int, number: int) -> tuple[Tensor, Tensor]:
        hidden = self._stash.pop((layer, number)).requires_grad_(layer > 0 or self._trains_embedding)
        return hidden, self._replays[number].layer(layer, hidden)

    def _forward(self, layer: int, number: int) -> None:
        if self._training and layer < self._recomputed:
            with torch.no_grad():
                output = self._replays[number].layer(layer, self._stash.get((layer, number)))
        else:
            hidden, output = self._run_layer(layer, number)
            if self._training:
                self._graphs[layer, number] = hidden, output
        self._stash.put((layer + 1, number), output)

    def _loss(self, number: int) -> Tensor:
        hidden = self._stash.pop((self._layers, number)).requires_grad_()
        loss = backward(self._replays[number].loss(hidden))
        if hidden.grad is not None:
            self._stash.put(number, hidden.grad)
        return loss

    def _backward(self, layer: int, number: int) -> None:
        kept = layer >= self._recomputed
        hidden, output = self._graphs.pop((layer, number)) if kept else self._run_layer(layer, number)
        gradient = self._stash.pop(number)
        if output.requires_grad:
            output.backward(gradient)
        if hidden.grad is not None:
            self._stash.put(number, hidden.grad)

    def run(self) -> Tensor:
        numbers = range(len(self._replays))
        for number in numbers:
            self._embed(number)
        for layer in range(self._layers):
            self._streamer.switch_to(layer, 1)
            for number in numbers:
                self._forward(layer, number)
        loss = total(map(self._loss, numbers))
        if not self._training:
            return loss
        for layer in reversed(range(self._layers)):
            self._streamer.switch_to(layer, -1)
            for number in numbers:
                self._backward(layer, number)
        for number in numbers if self._trains_embedding else ():
            self._replays[number].embed().backward(self._stash.pop(number))
        return loss
