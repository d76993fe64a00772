"""In training, a hybrid's mixers call our convolution and delta rule in place of transformers' functions.

transformers would take `causal-conv1d` and `flash-linear-attention` wherever they are installed, unchecked. Our ops
take them once they have passed the first-use check. No class or module of transformers is changed.
"""

import types
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loratune.kernels.hybrid.convolution import causal_convolution
from loratune.kernels.hybrid.delta_rule import gated_delta_rule
from loratune.model.batch import running_batch
from loratune.system.internals import undecorated_function

Function = Callable[..., Any]


def _convolve(
    original: Function, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None, **options: Any
) -> Tensor:
    """`x` is [sequences, channels, tokens]."""
    is_usual = activation in (None, "silu", "swish") and options.get("dilation", 1) == 1
    if not is_usual or weight.requires_grad:
        return original(x, weight, bias, activation=activation, **options)
    return causal_convolution(x.mT, weight, bias, activation is not None).mT


def _apply_delta_rule(
    original: Function, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    has_state = options.get("initial_state") is not None or options.get("output_final_state")
    if has_state or not options.get("use_qk_l2norm_in_kernel"):
        return original(q, k, v, g=g, beta=beta, **options)
    if k.shape[2] != v.shape[2]:
        q, k = (x.repeat_interleave(v.shape[2] // k.shape[2], 2) for x in (q, k))
    return gated_delta_rule(q, k, v, g, beta), None


def _probes(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _try_convolution(function: Function) -> Tensor:
    return function(*_probes((2, 3, 7), (3, 4), (3,)), activation="silu")


def _try_delta_rule(function: Function) -> Tensor:
    q, k, v, g, beta = _probes(*[(1, 70, 2, 4)] * 3, *[(1, 70, 2)] * 2)
    return function(q, k, v, g=-g.sigmoid(), beta=beta.sigmoid(), use_qk_l2norm_in_kernel=True)[0]


class _StandIn(NamedTuple):
    op: str  # its name among the kernels
    function: Function  # it takes transformers' function, and then that one's arguments
    tried: Callable[[Function], Tensor]

    def matches(self, original: Function) -> bool:
        try:
            ours = self.tried(partial(self.function, original))
            return torch.allclose(ours, self.tried(original), rtol=1e-4, atol=1e-5)
        except Exception:  # it takes other arguments
            return False


_STAND_INS = {
    "causal_conv1d_fn": _StandIn("causal_convolution", _convolve, _try_convolution),
    "torch_chunk_gated_delta_rule": _StandIn("gated_delta_rule", _apply_delta_rule, _try_delta_rule),
}


@cache
def _with_our_ops(decorated: Function, depth: int = 1) -> tuple[Function, frozenset[str]]:
    """A copy of the function that finds our ops under the names of its module's own, and which ops those are.

    The same goes for the functions that it calls, to this depth.
    """
    function = undecorated_function(decorated)
    if function is None:
        return decorated, frozenset()
    replaced: dict[str, Function] = {}
    ops: set[str] = set()
    for name in function.__code__.co_names:
        called = function.__globals__.get(name)
        in_torch = undecorated_function(called)
        if in_torch is None:
            continue
        if name in _STAND_INS and _STAND_INS[name].matches(in_torch):
            replaced[name] = partial(_STAND_INS[name].function, in_torch)
            ops.add(_STAND_INS[name].op)
        elif depth:
            replaced[name], its_ops = _with_our_ops(called, depth - 1)
            ops |= its_ops
    if not ops:
        return decorated, frozenset()
    names = function.__globals__ | replaced
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy, frozenset(ops)


def _in_batches(ours: Function, original: Function) -> Function:
    """The copy lacks the original's decorators, which transformers' generation may need."""

    @wraps(ours)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return (ours if running_batch() else original)(*args, **kwargs)

    return forward


def use_our_mixer_ops(model: nn.Module) -> list[str]:
    """Returns the names of the ops that the model now calls."""
    used: set[str] = set()
    for module in model.modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()) and "forward" not in vars(module):
            ours, ops = _with_our_ops(type(module).forward)
            if ops:
                module.forward = types.MethodType(_in_batches(ours, type(module).forward), module)
                used |= ops
    return sorted(used)
