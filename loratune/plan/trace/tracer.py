"""Run a micro-batch through a network on fake tensors, and watch its memory."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loratune.kernels.choosing.agreement import first_line
from loratune.kernels.choosing.catalog import Kernel, kernels_for
from loratune.kernels.choosing.choice import torch_only, tracing_with
from loratune.kernels.support import Support, assuming
from loratune.model.batch import Batch, BatchTensors
from loratune.model.modules import FrozenLinear
from loratune.model.network import Network
from loratune.model.recompute import hidden_of
from loratune.model.replay import as_layer_result
from loratune.model.spec import DTYPES, ModelSpec
from loratune.plan.inputs import DataShape
from loratune.plan.trace.activations import Activations, Trace, extended
from loratune.plan.trace.live_bytes import LiveBytes, Site
from loratune.plan.trace.worst_batches import batch_of, longest_sequences, most_sequences
from loratune.system.caches import cache_file, code_digest
from loratune.system.files import write_text
from loratune.system.internals import fake_tensor_mode, needs_values
from loratune.system.terminal import log

_SHORT_TRACE = 8192  # tokens. Past twice as many, a micro-batch is reckoned from two shorter ones


@contextmanager
def _quiet_fake_errors() -> Iterator[None]:
    """torch logs a failed op on fake tensors before it raises."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        yield
    finally:
        logging.disable(before)


class _LayerWatcher:
    """Stands around each layer in a trace, and notes what lives before, during and after it."""

    def __init__(self, network: Network, stand_ins: list[int], counter: LiveBytes) -> None:
        self._network = network
        self._stand_ins = stand_ins
        self._counter = counter
        self._running: int | None = None  # the layer at work, forward or backward; None outside the layers
        # A layer that text never reaches, such as one that attends to images, stays at zero.
        self.before: Counter[int] = Counter()
        self.after: Counter[int] = Counter()
        self._peaks: dict[int | None, dict[Site, int]] = {}
        self.hidden = 0
        self.attention = 0

    def enter(self, layer: int | None) -> None:
        """What follows is this layer's work."""
        peaks = self._peaks.setdefault(self._running, {})
        for site, size in self._counter.take_peaks_by_site().items():
            peaks[site] = max(peaks.get(site, 0), size)
        self._running = layer

    def peaks_above(self, layer: int | None, base: int) -> dict[Site, int]:
        """By how much each of this layer's sites has exceeded `base`."""
        return {site: max(0, size - base) for site, size in self._peaks.get(layer, {}).items()}

    def __call__(self, index: int, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stand_ins[index] != index:
            return as_layer_result(self._network, hidden_of(args, kwargs))
        self.enter(index)
        self.before[index] = self._counter.live
        attended = self._counter.attended
        result = self._network.run_layer(index, forward, args, kwargs)
        self.after[index] = self._counter.live
        self.attention = max(self.attention, self._counter.attended - attended)
        self.enter(None)

        hidden = result if isinstance(result, Tensor) else result[0]
        self.hidden = max(self.hidden, hidden.nbytes)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.enter(index))
        return result


def _stand_ins(network: Network, in_pieces: bool) -> list[int]:
    """For each layer, the first of its kind, which is traced in its place."""
    count = len(network.layers)
    if not network.shortcuts.replay:
        return list(range(count))
    layer_types = getattr(network.spec.text_config, "layer_types", None) or ()
    first_of_kind: dict[object, int] = {}
    stand_ins = []
    for index, block in enumerate(network.layer_blocks):
        kind = (
            # The first layer's input needs no gradient, and the last computes only target rows. Pieces do neither.
            index == 0 and not in_pieces,
            index == count - 1 and not in_pieces,
            tuple(frozen.format for frozen in block.frozen_weights),
            tuple(tuple(tensor.shape) for _, _, tensor in block.small_tensors()),
            tuple(layer_types[index : index + 1]),
        )
        stand_ins.append(first_of_kind.setdefault(kind, index))
    return stand_ins


class Tracer:
    """Answers for one model on one kind of device, and remembers its answers."""

    def __init__(self, spec: ModelSpec, support: Support, data: DataShape) -> None:
        self._support = support
        self._data = data.padded() if spec.shortcuts.pads else data
        self.network = Network(spec)
        self._mode = fake_tensor_mode()
        self._results: dict[tuple[int, int | None], Activations] = {}
        self._kernels: list[Kernel] = []  # those that the card will take, if they pass their check
        if support.capability and not torch_only():
            dtype = DTYPES[spec.dtype]
            self._kernels = [k for k in kernels_for(spec.quantization) if not k.lacks(support.capability, dtype)]

    @cached_property
    def _loaded(self) -> Network:
        network = self.network
        traced_layers = [network.layer_blocks[index] for index in set(_stand_ins(network, in_pieces=False))]
        for block in (*network.outer_blocks, *traced_layers):
            block.materialize(lambda _, __, empty: torch.empty(empty.shape, dtype=empty.dtype), torch.device("cpu"))
            block.bind(torch.empty(block.nbytes, dtype=torch.uint8))
        for parameter in network.adapters():
            parameter.grad = None if parameter.is_meta else torch.empty_like(parameter)
        self._shorten_head()
        return network

    def _shorten_head(self) -> None:
        """The chunked loss takes the same memory for each tile of the vocabulary, so two tiles show it."""
        head = self.network.model.get_output_embeddings()
        is_tiled = self.network.shortcuts.chunked_loss and isinstance(head, FrozenLinear)
        if is_tiled and head.factors is None and head.is_plain:
            tile_rows = max(256, self._support.tile_elements // head.in_features)
            head.frozen.bound = head.matrix.slice(0, min(head.out_features, 2 * tile_rows))

    def _card_routes(self, counter: LiveBytes) -> dict[str, Callable[..., Any]]:
        """torch's own attention kernel runs on fake tensors. Ours do not, so their torch routes stand in."""
        return {
            kernel.name: kernel.device_code() if kernel.gradients else counter.as_one_kernel(kernel.torch_route())
            for kernel in self._kernels
        }

    def _trace(self, batch: Batch, slice_tokens: int | None) -> Trace:
        network = self._loaded
        network.set_memory_limits(0, slice_tokens)
        in_pieces = network.runs_in_pieces(batch.rows) and network.shortcuts.recompute
        if in_pieces:
            network.set_memory_limits(len(network.layers), slice_tokens)
        stand_ins = _stand_ins(network, in_pieces)
        counter = LiveBytes()
        watcher = _LayerWatcher(network, stand_ins, counter)
        with tracing_with(self._card_routes(counter)), counter, network.layers_through(watcher):
            host = BatchTensors(*(torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in batch.host))
            loss = network(Batch(host, batch.lengths, batch.target_counts, batch.dropout_seed)).sum()
            at_loss = counter.live
            loss.backward()
            watcher.enter(None)

        after_layers = watcher.after[max(watcher.after)]
        traced_layers = sorted(set(stand_ins))
        kinds = [traced_layers.index(index) for index in stand_ins]
        work_by_site = [watcher.peaks_above(index, watcher.before[index]) for index in traced_layers]
        tail_by_site = watcher.peaks_above(None, after_layers)
        activations = Activations(
            entry=watcher.before[min(watcher.before)],
            hidden=watcher.hidden,
            kept=[watcher.after[index] - watcher.before[index] for index in stand_ins],
            work=[max(work_by_site[kind].values(), default=0) for kind in kinds],
            tail=max(tail_by_site.values()),
            tail_kept=max(0, at_loss - after_layers),
            attention=watcher.attention if network.shortcuts.packing and not in_pieces else 0,
        )
        return Trace(batch.rows, activations, kinds, work_by_site, tail_by_site, counter.largest)

    def _reckoned(self, tokens: int, slice_tokens: int | None) -> Activations | None:
        """A long micro-batch has too many pieces and blocks to trace quickly, so two short ones are traced."""
        short = 2 * slice_tokens if slice_tokens else _SHORT_TRACE
        if tokens <= 2 * short:
            return None
        if self._data.is_padded and len(longest_sequences(tokens, self._data)) > 1:
            return None  # shorter padded batches would have another shape
        first, second = (self._traced(longest_sequences(own, self._data), slice_tokens) for own in (short, 2 * short))
        return extended(first, second, tokens)

    def _estimate(self, tokens: int) -> Activations:
        """A generous guess, for models that cannot be traced."""
        spec = self.network.spec
        tables = self.network.table_blocks
        width = tables[0].frozen_weights[0].format.columns if tables else 4096
        hidden = tokens * width * DTYPES[spec.dtype].itemsize

        kept = 40 * hidden
        if not spec.shortcuts.packing:  # the model's own attention may hold its scores
            heads = spec.size("num_attention_heads")
            kept += 12 * heads * min(tokens, self._data.longest) * tokens
        logits = 16 * tokens * spec.vocab_size
        if spec.shortcuts.chunked_loss:
            logits = min(logits, 16 * self._support.tile_elements)
        layers = len(self.network.layers)
        return Activations(
            entry=2 * hidden,
            hidden=hidden,
            kept=[kept] * layers,
            work=[2 * kept] * layers,
            tail=12 * hidden + logits,
            tail_kept=3 * hidden,
            traced=False,
        )

    def _cache_file(self, lengths: list[int], slice_tokens: int | None) -> Path:
        network = self.network
        blocks = [*network.outer_blocks, *network.layer_blocks]
        shapes = [(name, tensor.shape) for block in blocks for name, _, tensor in block.small_tensors()]
        formats = [frozen.format for block in blocks for frozen in block.frozen_weights]
        settings = network.spec.dtype, network.shortcuts, network.lora, self._support, self._kernels
        work = lengths, slice_tokens, self._data.is_padded, self._data.target_share
        code = code_digest("model weights kernels plan/trace", "torch transformers")
        return cache_file("traces", network.spec.architecture, shapes, formats, settings, work, code)

    def _traced(self, lengths: list[int], slice_tokens: int | None) -> Trace:
        """A trace takes a second or two, so a second run reads the first one's."""
        path = self._cache_file(lengths, slice_tokens)
        with suppress(OSError, ValueError, TypeError, KeyError):  # absent or damaged
            stored = json.loads(path.read_text())
            return Trace(**stored | {"activations": Activations(**stored["activations"])})
        batch = batch_of(lengths, self._data, bool(self.network.lora.dropout))
        with _quiet_fake_errors(), self._mode, assuming(self._support), torch.enable_grad():
            trace = self._trace(batch, slice_tokens)
        with suppress(OSError):
            write_text(path, json.dumps(asdict(trace)))
        return trace

    def _worst(self, tokens: int, slice_tokens: int | None) -> Activations:
        longest = longest_sequences(tokens, self._data)
        found = self._reckoned(tokens, slice_tokens) or self._traced(longest, slice_tokens).activations
        if not (self._data.is_padded or self.network.mixers):
            return found
        most = most_sequences(tokens, self._data)
        if len(most) <= len(longest):
            return found
        return found.at_least(self._traced(most, slice_tokens).activations)

    def _found(self, tokens: int, slice_tokens: int | None) -> Activations:
        try:
            return self._worst(tokens, slice_tokens)
        except Exception as error:
            # Control flow that depends on values is expected, and the plan notes it. Anything else may be a fault.
            if not needs_values(error) and not self._results:
                log.warning(f"Tracing this model's memory failed, so the plan guesses it ({first_line(error)}).")
            return self._estimate(tokens)

    def activations(self, tokens: int, slice_tokens: int | None) -> Activations:
        """For the worst micro-batch of `tokens`, in pieces of `slice_tokens` if that is given."""
        if (tokens, slice_tokens) not in self._results:
            self._results[tokens, slice_tokens] = self._found(tokens, slice_tokens)
        return self._results[tokens, slice_tokens]
