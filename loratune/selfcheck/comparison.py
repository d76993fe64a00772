"""Loss and gradients on a tiny model: plain transformers and PEFT on one side, our network on the other."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from loratune.errors import InputError
from loratune.model.adapters import named_adapters, peft_settings
from loratune.model.adapters.saving import file_tensors
from loratune.model.batch import IGNORED, Batch, pack, pad
from loratune.model.network import Network
from loratune.model.replay import Replay
from loratune.model.spec import ModelSpec, Shortcuts
from loratune.selfcheck.decoding import decoding_distance
from loratune.selfcheck.shrink import PLAIN_TOKENS
from loratune.weights.checkpoint import Weights

_LENGTHS = (19, 3, 37, 12)
_SHARED_TOKENS = 5
_CPU = torch.device("cpu")


class Row(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray


class Outcome(NamedTuple):
    """A summed loss, and its gradients by PEFT's key."""

    loss: float
    gradients: dict[str, Tensor]

    @classmethod
    def of(cls, loss: float, parameters: Mapping[str, Tensor]) -> "Outcome":
        """After a backward pass. A parameter that it did not reach has a gradient of zero."""
        gradients = {}
        for key, parameter in parameters.items():
            gradients[key] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        return cls(loss, gradients)

    def distance(self, expected: "Outcome") -> float:
        """The worst relative error. A gradient that is all but zero is measured against the typical one."""
        floor = torch.stack([each.norm() for each in expected.gradients.values()]).mean() / 100
        errors = [torch.tensor(abs(self.loss / expected.loss - 1))]
        for key, gradient in expected.gradients.items():
            errors.append((self.gradients[key] - gradient).norm() / gradient.norm().max(floor))
        return float(torch.stack(errors).max())


def _rows(spec: ModelSpec, longest: int) -> list[Row]:
    """Of very different lengths, with untrained tokens at the start and in the middle. The last two start alike."""
    random = np.random.default_rng(0)
    rows = []
    for length in _LENGTHS:
        ids = random.integers(PLAIN_TOKENS.start, min(PLAIN_TOKENS.stop, spec.vocab_size), min(length, longest))
        if spec.new_token_ids:
            ids[::3] = random.choice(spec.new_token_ids, len(ids[::3]))
        is_trained = np.arange(-len(ids), 0) % 8 >= 3  # five of every eight, counted from the end
        rows.append(Row(ids, np.where(is_trained, ids, IGNORED)))
    rows[-1].input_ids[:_SHARED_TOKENS] = rows[-2].input_ids[:_SHARED_TOKENS]
    for row in rows[-2:]:
        row.labels[: _SHARED_TOKENS + 1] = IGNORED
    return rows


def _replayed(network: Network, batches: list[Batch]) -> float:
    """In offload's order: each layer sees all the batches, forward with no graph and then again for backward."""
    replays = [Replay(network, batch) for batch in batches]
    inputs = [[replay.embed().detach() for replay in replays]]  # by layer, then by batch
    with torch.no_grad():
        for layer in range(len(network.layers)):
            inputs.append([replay.layer(layer, x) for replay, x in zip(replays, inputs[-1], strict=True)])

    outputs = [x.detach().requires_grad_() for x in inputs.pop()]
    loss = torch.stack([-replay.logprobs(x).sum() for replay, x in zip(replays, outputs, strict=True)]).sum()
    loss.backward()

    for layer in reversed(range(len(network.layers))):
        leaves = [x.detach().requires_grad_() for x in inputs.pop()]
        for replay, x, output in zip(replays, leaves, outputs, strict=True):
            replay.layer(layer, x).backward(output.grad)
        outputs = leaves
    for replay, output in zip(replays, outputs, strict=True):
        embedded = replay.embed()
        if embedded.requires_grad:
            embedded.backward(output.grad)
    return loss.item()


def _key_in_file(parameter_name: str) -> str:
    """PEFT's key for one of its parameters, which lacks the adapter's name."""
    key = parameter_name.replace(".modules_to_save.", ".").replace(".default", "")
    return key.replace("magnitude_vector.weight", "magnitude_vector")


class Comparison:
    """One tiny model and a few rows, to run PEFT's way once and our way with any shortcuts."""

    def __init__(self, spec: ModelSpec, tiny_model: Any, longest: int, folder: Path) -> None:
        """`spec` describes the tiny model. Its weights go through a file in `folder`, as real ones do."""
        self._spec = spec
        self._tiny_model = tiny_model
        self._rows = _rows(spec, longest)
        self._path = folder / "model.safetensors"
        save_file({name: tensor.contiguous().clone() for name, tensor in tiny_model.state_dict().items()}, self._path)
        self._adapters: dict[str, Tensor] = {}
        self._plain_logits: list[Tensor] = []  # for each row, [its tokens but the last, vocabulary]
        self.layer_tuple = 0
        self.unread_by_peft: list[str] = []  # PEFT renames keys as it loads, for some models wrongly

    @torch.no_grad()
    def is_causal(self) -> bool:
        """Whether the first half of a row is predicted alike when the second half is reversed."""
        ids = torch.from_numpy(max((row.input_ids for row in self._rows), key=len))[None]
        half = ids.shape[1] // 2
        other_ids = torch.cat([ids[:, :half], ids[:, half:].flip(1)], 1)
        logits = self._tiny_model(input_ids=ids, use_cache=False).logits[0, :half]
        other_logits = self._tiny_model(input_ids=other_ids, use_cache=False).logits[0, :half]
        return bool((logits - other_logits).norm() <= 1e-4 * logits.norm())

    def _move_adapters(self, model: nn.Module, trained: dict[str, nn.Parameter], network: Network) -> None:
        """With B at zero, A would have no gradient. The values go in as a saved file's do, to see that they arrive."""
        from peft import set_peft_model_state_dict

        self._adapters = {key: own.data + torch.randn_like(own) / 32 for key, own in trained.items()}
        with suppress(Exception):  # which leaves them all unread
            set_peft_model_state_dict(model, file_tensors(network, self._adapters))
        self.unread_by_peft = [key for key, own in trained.items() if not torch.equal(own, self._adapters[key])]
        for key, parameter in trained.items():
            parameter.data = self._adapters[key]

    def plain(self, network: Network) -> Outcome:
        """PEFT's result, an unpadded example at a time, with the adapters that `network` has. Call it once, first."""
        from peft import LoraConfig, get_peft_model

        settings = peft_settings(network) | {"task_type": None, "inference_mode": False}
        model = get_peft_model(self._tiny_model, LoraConfig(**settings)).eval()
        found = {_key_in_file(name): own for name, own in model.named_parameters() if own.requires_grad}
        trained = {key: found[key] for key in named_adapters(network)}
        self._move_adapters(model, trained, network)

        total = 0.0
        for row in self._rows:
            logits = model(input_ids=torch.from_numpy(row.input_ids)[None], use_cache=False).logits[0, :-1]
            self._plain_logits.append(logits.detach())
            loss = nn.functional.cross_entropy(logits.float(), torch.from_numpy(row.labels[1:]), reduction="sum")
            if loss.requires_grad:
                loss.backward()
            total += loss.item()
        if all(parameter.grad is None for parameter in trained.values()):
            raise InputError(
                f"No gradient reaches the adapters of {self._spec.config.model}, in plain PEFT either, so nothing "
                "would train. Choose other `target_modules`, or another model."
            )
        outcome = Outcome.of(total, trained)
        if outcome.distance(outcome) != 0:
            raise ValueError("its gradients in plain PEFT are all zero or not finite")
        return outcome

    def _watch_layer(self, network: Network, *call: Any) -> Any:
        result = network.run_layer(*call)
        self.layer_tuple = len(result) if isinstance(result, tuple | list) else 0
        return result

    def _network(self, shortcuts: Shortcuts) -> Network:
        network = Network(replace(self._spec, shortcuts=shortcuts))
        weights = Weights([self._path], network.layout, renamed=False)
        for block in (*network.outer_blocks, *network.layer_blocks):
            weights.load_small(block, _CPU)
            block.bind(weights.read_block(block))
        for key, parameter in named_adapters(network).items():
            parameter.data.copy_(self._adapters[key])
        return network

    def decoding_distance(self, shortcuts: Shortcuts) -> float:
        """How far our decoder's logits are from PEFT's."""
        return decoding_distance(self._network(shortcuts), [row.input_ids for row in self._rows], self._plain_logits)

    def ours(self, shortcuts: Shortcuts) -> Outcome:
        """Our network's result with these shortcuts, on the same rows and adapters."""
        network = self._network(shortcuts)
        trained = named_adapters(network)
        groups = [[row] for row in self._rows] if shortcuts.one_at_a_time else [self._rows[:2], self._rows[2:]]
        make_batch = pad if shortcuts.pads else partial(pack, share_prefix=shortcuts.shared_prefix)
        batches = [make_batch(group) for group in groups]
        if shortcuts.replay:
            return Outcome.of(_replayed(network, batches), trained)
        if shortcuts.recompute:
            network.set_memory_limits(len(network.layers), 32)
        network.around_layer = partial(self._watch_layer, network)
        total = 0.0
        for batch in batches:
            loss = -network(batch).sum()
            loss.backward()
            total += loss.item()
        return Outcome.of(total, trained)
