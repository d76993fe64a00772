"""Put fused ops into module instances that are shown to compute the same thing. No class is changed."""

import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from loratune.kernels.gate import ACTIVATIONS, gate_reference
from loratune.kernels.norm import rms_norm, rms_norm_reference
from loratune.kernels.rope import rope, rope_reference
from loratune.model.batch import Batch, running_batch
from loratune.model.decoding.cache import running_cache
from loratune.model.modules import FrozenLinear, project_together
from loratune.model.pieces.piece import Piece, in_piece, running_piece, windows
from loratune.model.recompute import recomputed

_ROPE = "apply_rotary_pos_emb"


def _probe(*shape: int) -> Tensor:
    return 4 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def behaves_like(module: nn.Module, parameters: dict[str, Tensor], width: int, expected: Callable[..., Tensor]) -> bool:
    """Whether `module`, with these parameters, gives what `expected` does on a random input of this width."""
    x = _probe(2, 3, width)
    try:
        return torch.allclose(torch.func.functional_call(module, parameters, x), expected(x), rtol=1e-5, atol=1e-5)
    except Exception:  # it takes other arguments, or returns something else
        return False


def _together(x: Tensor, linears: list[FrozenLinear], with_values: bool = True) -> list[Tensor]:
    one_format = len({linear.frozen.format.quantization for linear in linears}) == 1
    if one_format and all(linear.is_plain for linear in linears):
        return project_together(x, linears, with_values=with_values)
    return [FrozenLinear.forward(linear, x) for linear in linears]


@contextmanager
def _product_of(owner: object) -> Iterator[bool]:
    """Around a product that a piece of a layer may do without. Gives whether its values are read."""
    piece = running_piece()
    yield piece is None or owner not in piece.unread_products
    if piece:
        piece.products_since_last_save.add(owner)


class _SharedInput:
    """q, k and v: the first call computes all three, and the others collect theirs if their input is the same."""

    def __init__(self, linears: list[FrozenLinear]) -> None:
        self._linears = linears
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # by linear: the input, and its output

    def forget(self, *_: object) -> None:
        """After an error, such as lack of memory, outputs that nobody collected would keep the whole graph alive."""
        self._waiting = {}

    def _project(self, x: Tensor) -> list[Tensor]:
        piece = running_piece()
        has_attended = piece is not None and piece.attended is not None
        with _product_of(self) as is_read:
            return _together(x, self._linears, is_read and not has_attended)

    def forward(self, index: int, x: Tensor) -> Tensor:
        if index == 0:
            self._waiting = {own: (x, out) for own, out in enumerate(self._project(x))}
        source, out = self._waiting.pop(index, (None, x))
        return out if source is x else FrozenLinear.forward(self._linears[index], x)


@dataclass(eq=False)
class GatedMLP:
    """down(activation(gate(x)) * up(x)), where x is [..., rows, width]."""

    gate: FrozenLinear
    up: FrozenLinear
    down: FrozenLinear
    activation: str
    targets_only: bool = False  # in the last layer, other rows reach no loss
    slice_tokens: int | None = None  # for a layer that does not run in pieces as a whole

    def _whole(self, x: Tensor) -> Tensor:
        gate, up = _together(x, [self.gate, self.up])
        if not self.down.is_plain:
            return self.down(gate_reference(gate, up, self.activation))
        with _product_of(self) as is_read:
            return project_together(gate, [self.down], (up, self.activation), is_read)[0]

    def _sliced(self, x: Tensor) -> Tensor:
        rows = x.shape[-2]
        if not self.slice_tokens or rows <= self.slice_tokens:
            return self._whole(x)
        outputs = []
        for window, own_rows in zip(windows(rows, self.slice_tokens), x.split(self.slice_tokens, -2), strict=True):
            with in_piece(Piece(window)):
                outputs.append(recomputed(self._whole, own_rows))
        return torch.cat(outputs, -2)

    def __call__(self, x: Tensor) -> Tensor:
        batch = running_batch()
        if batch is None or running_piece():
            return self._whole(x)
        if batch.is_padded:
            return self._in_batch(x.flatten(0, -2), batch).unflatten(0, x.shape[:-1])
        return self._in_batch(x, batch)

    def _in_batch(self, x: Tensor, batch: Batch) -> Tensor:
        # A dropout mask is for all rows, so that it is the same when they run in pieces.
        drops = batch.dropout_seed is not None and self.down.lora.dropout > 0
        if drops or not self.targets_only:
            return self._sliced(x)
        positions = batch.on(x.device).positions
        out = self._sliced(x.index_select(-2, positions))
        return out.new_zeros(*x.shape[:-1], out.shape[-1]).index_add(-2, positions, out)


def _linears(module: nn.Module, *names: str) -> list[FrozenLinear] | None:
    """The module's linear layers of these names, if it has them all."""
    children = [getattr(module, name, None) for name in names]
    found = [child for child in children if isinstance(child, FrozenLinear)]
    return found if len(found) == len(names) else None


def _gated_mlp(module: Any) -> GatedMLP | None:
    linears = _linears(module, "gate_proj", "up_proj", "down_proj")
    if not linears or not isinstance(getattr(module, "act_fn", None), nn.Module):
        return None
    # A clamp or a multiplier would show in the names or numbers that forward uses, even if no test input met it.
    code = type(module).forward.__code__
    has_numbers = any(isinstance(constant, int | float) for constant in code.co_consts)
    if set(code.co_names) != {"gate_proj", "up_proj", "down_proj", "act_fn"} or has_numbers or code.co_argcount != 2:
        return None
    gate, up, down = linears
    for activation, (function, _) in ACTIVATIONS.items():
        if behaves_like(module.act_fn, {}, 64, function):
            return GatedMLP(gate, up, down, activation)
    return None


def _norm_offset(module: nn.Module, width: int, eps: float) -> float | None:
    """What this RMSNorm adds to its weight, or None if it computes something else."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    weight = _probe(width)
    for offset in (0.0, 1.0):
        expected = partial(rms_norm_reference, weight=weight, eps=eps, offset=offset)
        if behaves_like(module, {"weight": weight}, width, expected):
            return offset
    return None


def _fuse_norm(module: Any, known_offsets: dict[object, float | None]) -> None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    if eps is None or list(shapes) != ["weight"] or len(shapes["weight"]) != 1:
        return
    (width,) = shapes["weight"]
    key = type(module), width, repr(module)
    if key not in known_offsets:
        known_offsets[key] = _norm_offset(module, width, eps)
    offset = known_offsets[key]
    if offset is not None:
        module.forward = lambda x: rms_norm(x, module.weight, eps, offset)


@cache
def _forward_with_fused_rope(kind: Any) -> Callable[..., Any] | None:
    """A copy of an attention class's forward that finds our RoPE under the name of its module's own."""
    forward = inspect.unwrap(kind.forward)
    original = forward.__globals__.get(_ROPE) if _ROPE in forward.__code__.co_names else None
    q = _probe(1, 4, 3, 8)
    k = _probe(1, 2, 3, 8)
    cos = _probe(1, 3, 8)
    sin = _probe(1, 3, 9)[..., :8]  # of another shape, so of other values
    try:
        assert original is not None
        torch.testing.assert_close(original(q, k, cos, sin), tuple(rope_reference(x, cos, sin) for x in (q, k)))
    except Exception:
        return None

    def fused(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or cos.shape[-1] != q.shape[-1] or cos.ndim != 3:
            return original(q, k, cos, sin, *args, **kwargs)
        return rope(q, cos[:, None], sin[:, None]), rope(k, cos[:, None], sin[:, None])

    names = {**forward.__globals__, _ROPE: fused}
    copy = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _attend(module: nn.Module, fused: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The copy lacks forward's decorators, which transformers' `generate` may need.
    return (fused if running_batch() or running_cache() else type(module).forward)(module, *args, **kwargs)


def _fuse_attention(module: nn.Module, projections: list[FrozenLinear]) -> None:
    if len({linear.in_features for linear in projections}) == 1:
        shared = _SharedInput(projections)
        module.register_forward_hook(shared.forget, always_call=True)
        for index, linear in enumerate(projections):
            linear.forward = partial(shared.forward, index)  # type: ignore[method-assign]
    fused = _forward_with_fused_rope(type(module))  # type: ignore[arg-type]
    if fused:
        module.forward = partial(_attend, module, fused)


def fuse(model: nn.Module, last_layer: nn.Module | None) -> list[GatedMLP]:
    """Returns the MLPs that it fused. `last_layer` is given if only its rows at target positions are read."""
    mlps = []
    known_offsets: dict[object, float | None] = {}
    for module in model.modules():
        mlp = _gated_mlp(module)
        projections = _linears(module, "q_proj", "k_proj", "v_proj")
        if "RMSNorm" in type(module).__name__:
            _fuse_norm(module, known_offsets)
        elif mlp:
            mlp.targets_only = module is getattr(last_layer, "mlp", None)
            module.forward = mlp
            mlps.append(mlp)
        elif projections:
            _fuse_attention(module, projections)
    return mlps
