"""The model as the loop sees it: a batch in, its target tokens' log-probabilities out."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from loratune.kernels.adapter_copies import AdapterCopies
from loratune.kernels.logprobs import LogitTransform, logprobs_reference, token_logprobs, trained_head_logprobs
from loratune.kernels.support import support
from loratune.model import conversion, packing
from loratune.model.batch import Batch, running, running_batch
from loratune.model.fusions import fuse
from loratune.model.hybrid.mixers import keep_sequences_apart
from loratune.model.hybrid.ops import use_our_mixer_ops
from loratune.model.modules import FrozenLinear, FrozenModule
from loratune.model.pieces.layer import run_in_pieces
from loratune.model.recompute import LayerCall, hidden_of, keeping_attention, recomputed
from loratune.model.spec import ModelSpec, plain_skeleton, quiet_transformers
from loratune.model.targets import add_adapters
from loratune.system.internals import attention_implementation, set_attention_implementation
from loratune.weights.blocks import FrozenWeight, WeightBlock
from loratune.weights.layout import Layout

# (layer index, the layer's own forward, its arguments, its keyword arguments) -> its result
AroundLayer = Callable[[int, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Reached(Exception):
    """Leaves the model's forward early, with a value."""


def logit_transform(text_config: Any) -> LogitTransform:
    """From the names that transformers' configs use. The self-check finds any model that does otherwise."""
    multiplier = getattr(text_config, "logit_scale", None) or 1
    divisor = getattr(text_config, "logits_scaling", None) or 1
    return LogitTransform(multiplier / divisor, getattr(text_config, "final_logit_softcapping", None))


class Network(nn.Module):
    """An empty skeleton until a placement loads it."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.shortcuts = spec.shortcuts
        model = plain_skeleton(spec)
        self.model = model
        self.layout = Layout(model)
        conversion.drop_other_modalities(model)
        self.weight_names = [name for name, tensor in model.state_dict().items() if tensor.is_meta]
        layers = conversion.decoder_layers(model)
        self.lora, frozen_weights = conversion.replace_modules(model, spec, self.layout)
        add_adapters(model, spec, self.layout, self.lora)
        self.has_experts = any(name.endswith(".experts") for name in self.layout.module_names)
        self.layers = list(layers.values())
        self._make_blocks(list(layers), frozen_weights)

        self.recomputed_layers = 0  # the first ones: their activations would be held the longest
        self.keeps_attention = False
        self.piece_rows: int | None = None
        # Given a recomputed layer's input, the context to run the layer in. A placement may send the input away.
        self.saving_input: Callable[[Tensor], AbstractContextManager[object]] = nullcontext
        self._adapter_copies = AdapterCopies()
        self.around_layer: AroundLayer = self.run_layer
        for index, layer in enumerate(self.layers):
            layer.forward = partial(self._enter_layer, index, layer.forward)
        head = model.get_output_embeddings()
        self._chunked = self.shortcuts.chunked_loss and isinstance(head, FrozenLinear)
        if self._chunked:
            head.register_forward_pre_hook(self._stop_at_head)
        self._transform = logit_transform(spec.text_config)
        self.mlps = fuse(model, self.layers[-1] if self.layers else None) if self.shortcuts.fused_ops else []
        self.mixer_ops = use_our_mixer_ops(model) if self.shortcuts.fused_ops else []
        self.mixers = keep_sequences_apart(self.layers) if self.shortcuts.packing else []
        self._native_attention = attention_implementation(model.config)
        if self.shortcuts.packing:
            set_attention_implementation(model.config, packing.register())

    def _make_blocks(self, layer_names: list[str], frozen_weights: dict[FrozenWeight, str]) -> None:
        self.layer_blocks = [WeightBlock(name) for name in layer_names]
        self.rest = WeightBlock("rest")
        tables = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        # One, if the head is tied.
        table_weights = dict.fromkeys(table.frozen for table in tables if isinstance(table, FrozenModule))
        self.table_blocks = [WeightBlock(frozen_weights[frozen], [frozen]) for frozen in table_weights]

        # A module that several layers share belongs to none of them.
        owners: dict[nn.Module, set[WeightBlock]] = {}
        for layer, block in zip(self.layers, self.layer_blocks, strict=True):
            for module in layer.modules():
                owners.setdefault(module, set()).add(block)
        block_of = {}
        for name, module in self.model.named_modules():
            blocks = owners.get(module, set())
            block_of[name] = blocks.pop() if len(blocks) == 1 else self.rest
            block_of[name].modules[name] = module
        for frozen, name in frozen_weights.items():
            if frozen not in table_weights:
                block_of[name].frozen_weights.append(frozen)

    @property
    def outer_blocks(self) -> list[WeightBlock]:
        """All but the decoder layers'."""
        return [self.rest, *self.table_blocks]

    @property
    def device(self) -> torch.device:
        """Where the embedding and the head compute."""
        return next(tensor for _, _, tensor in self.rest.small_tensors()).device

    def adapters(self) -> list[nn.Parameter]:
        """Every trained parameter."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def set_memory_limits(self, recomputed_layers: int, piece_rows: int | None, keeps_attention: bool = False) -> None:
        """How much a forward pass may hold for backward. The result is the same whatever they are."""
        self.recomputed_layers = recomputed_layers
        self.keeps_attention = keeps_attention
        self.piece_rows = piece_rows
        for mlp in self.mlps:
            mlp.slice_tokens = piece_rows

    def _enter_layer(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.around_layer(index, forward, args, kwargs)

    def runs_in_pieces(self, rows: int) -> bool:
        """Whether a recomputed layer takes this many rows a piece at a time. If not, its MLP still may."""
        is_long = self.piece_rows is not None and rows > self.piece_rows
        return is_long and self.shortcuts.pieces and self.shortcuts.packing

    def run_layer(self, index: int, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a layer, holding for backward as much as the memory limits allow."""
        batch = running_batch()
        if index >= self.recomputed_layers or batch is None:
            return forward(*args, **kwargs)

        hidden = hidden_of(args, kwargs)
        call = LayerCall.of(forward, args, kwargs)
        training = torch.is_grad_enabled()
        with self.saving_input(hidden) if training else nullcontext():
            if self.piece_rows and self.runs_in_pieces(batch.rows):
                adapters = [parameter for parameter in self.layers[index].parameters() if parameter.requires_grad]
                return run_in_pieces(call, hidden, adapters, batch, self.piece_rows)
            if self.keeps_attention and training:
                forward = keeping_attention(forward)
            return recomputed(forward, hidden, *call.args, **call.kwargs)

    @contextmanager
    def layers_through(self, around: AroundLayer) -> Iterator[None]:
        """In this block, `around` is called in place of each decoder layer."""
        before = self.around_layer
        self.around_layer = around
        try:
            yield
        finally:
            self.around_layer = before

    @staticmethod
    def _stop_at_head(head: nn.Module, args: tuple[Tensor]) -> None:
        if running_batch():
            raise Reached(args[0])

    def run_model(self, batch: Batch) -> Any:
        """The head's input where the loss is chunked, else the logits; or whatever a layer's stand-in reached."""
        is_packed = len(batch.lengths) > 1 and not batch.is_padded
        if is_packed and not self.shortcuts.packing:
            raise RuntimeError("examples were packed for a model in which they would see each other")
        if batch.is_padded and not self.shortcuts.pads:
            raise RuntimeError("examples were padded for a model that is not known to ignore padding")
        tensors = batch.on(self.device)
        positions = {"position_ids": tensors.position_ids} if self.shortcuts.packing else {}
        try:
            with running(batch):
                return self.model(input_ids=tensors.input_ids, use_cache=False, **positions).logits
        except Reached as reached:
            return reached.args[0]

    def forward(self, batch: Batch) -> Tensor:
        """The log-probability of each target token: [target tokens], in fp32."""
        tensors = batch.on(self.device)
        rows = self.run_model(batch).flatten(0, -2).index_select(0, tensors.positions)  # [target tokens, width]
        targets = tensors.targets
        if not self._chunked:
            return logprobs_reference(LogitTransform().at_temperature(batch.temperature)(rows), targets)
        transform = self._transform.at_temperature(batch.temperature)
        head = self.model.get_output_embeddings()
        if head.trained_copy is not None:  # not in pieces, since each would make a gradient of the whole head
            return trained_head_logprobs(rows, targets, head.trained_copy, transform)
        if head.factors is None and head.trained_rows is None:
            if not self.piece_rows or len(rows) <= self.piece_rows:
                return token_logprobs(rows, targets, head, transform)
            pieces = zip(rows.split(self.piece_rows), targets.split(self.piece_rows), strict=True)
            return torch.cat([token_logprobs(*piece, head, transform) for piece in pieces])

        def chunk(rows: Tensor, targets: Tensor) -> Tensor:
            return logprobs_reference(transform(head.forward(rows)), targets)

        chunk_rows = max(128, support(rows.device).tile_elements // head.out_features)
        pieces = zip(rows.split(chunk_rows), targets.split(chunk_rows), strict=True)
        with running(batch):
            return torch.cat([recomputed(chunk, *piece) for piece in pieces])

    @torch.no_grad()
    def decode(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The logits after one new token in each row of the running cache: from [rows] to [rows, vocabulary]."""
        return self.model(input_ids=tokens[None], position_ids=positions[None], use_cache=False).logits[0]

    @torch.no_grad()
    def generate(self, **options: Any) -> Tensor:
        """transformers' generate, on the model's own attention and KV cache."""
        training_attention = attention_implementation(self.model.config)
        set_attention_implementation(self.model.config, self._native_attention)
        try:
            with quiet_transformers(), self.adapters_cast():
                return self.model.generate(**options)
        finally:
            set_attention_implementation(self.model.config, training_attention)

    @contextmanager
    def adapters_cast(self) -> Iterator[None]:
        """Cast the adapters to 16 bits once for all the work in this block, in which they must not change."""
        before = self.lora.copies
        self._adapter_copies.refresh()
        self.lora.copies = self._adapter_copies
        try:
            yield
        finally:
            self.lora.copies = before

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        """In this block the network is the base model."""
        self.lora.enabled = False
        try:
            yield
        finally:
            self.lora.enabled = True
