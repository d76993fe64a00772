"""A mixture of experts on frozen matrices, so that experts are quantized, sharded and offloaded like the rest.

Stacked experts and most routers are bare parameters, not linear layers. Their adapters have PEFT's shapes for those.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from loratune.kernels.grouped import sort_into_groups
from loratune.kernels.grouped_lora import Groups, project_grouped
from loratune.kernels.low_rank import Factors
from loratune.kernels.matrices.matrix import Matrix
from loratune.model.modules import LoraSettings
from loratune.system.internals import expert_gate
from loratune.weights.blocks import FrozenWeight


def expert_weight_names(module: nn.Module) -> tuple[str, str] | None:
    """The two stacked weights, if `module` follows transformers' experts interface."""
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", False):
        return None
    up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    names = (up, "down_proj")
    are_stacks = all(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in names)
    return names if are_stacks else None


class ParameterLora(nn.Module):
    """The LoRA factors, if it is given them, of a parameter that holds `count` matrices."""

    lora_A: nn.Parameter | None  # [count * rank, in]
    lora_B: nn.Parameter | None  # [out, rank * count]

    def __init__(self, parameter_name: str, count: int, in_features: int, out_features: int, lora: LoraSettings):
        super().__init__()
        self.parameter_name = parameter_name
        self.count = count
        self.in_features = in_features
        self.out_features = out_features
        self.lora = lora
        self.rank = lora.rank
        self.scale = lora.scale
        self.lora_A = self.lora_B = None
        self.name_seed = zlib.crc32(parameter_name.encode())

    def add_adapter(self) -> None:
        self.lora_A = nn.Parameter(torch.empty(self.count * self.rank, self.in_features, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(self.out_features, self.rank * self.count, device="meta"))

    @property
    def factors(self) -> Factors | None:
        if self.lora_A is None or self.lora_B is None or not self.lora.enabled:
            return None
        return self.lora_A, self.lora_B


class FrozenStack(ParameterLora):
    """One projection of all of a layer's experts. It takes the stacked weight's place, under the same name."""

    def __init__(self, frozen: FrozenWeight, count: int, lora: LoraSettings) -> None:
        super().__init__(frozen.name, count, frozen.format.columns, frozen.format.rows // count, lora)
        self.frozen = frozen

    @property
    def matrix(self) -> Matrix:
        return self.frozen.matrix

    def forward(self, x: Tensor, biases: Tensor | None, groups: Groups) -> Tensor:
        return project_grouped(x, self, biases, groups, self.factors, self.scale)


class RouterLora(ParameterLora):
    """For a router that has code of its own around a `weight`. That code runs on the weight plus the adapter."""

    def __init__(self, name: str, router: Any, lora: LoraSettings) -> None:
        experts, hidden = router.weight.shape
        super().__init__(f"{name}.weight", 1, hidden, experts, lora)
        self._attach = partial(self._attach_to, router)  # as an attribute, the router would become a submodule

    def _attach_to(self, router: Any) -> None:
        router.adapter = self
        router.forward = partial(self._route, router, router.forward)

    def add_adapter(self) -> None:
        if self.lora_A is None:
            self._attach()
        super().add_adapter()

    def _route(self, router: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.factors is None:
            return forward(*args, **kwargs)
        a, b = self.factors
        weight = router.weight
        # An instance's own attribute hides the parameter, which stays registered.
        vars(router)["weight"] = torch.addmm(weight.float(), b, a, alpha=self.scale).to(weight.dtype)
        try:
            return forward(*args, **kwargs)
        finally:
            del vars(router)["weight"]


class _Reordered(torch.autograd.Function):
    """Takes rows, each as often as any other. Backward takes rows too, where autograd's would sort or use atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        """`places` says where each row of `x` goes: [rows, copies of a row]."""
        ctx.save_for_backward(places)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        copies = grad.index_select(0, places.flatten())
        if places.shape[1] == 1:
            return copies, None, None
        return copies.unflatten(0, places.shape).sum(1), None, None


def run_experts(
    experts: Any,
    up_name: str,
    hidden_states: Tensor,  # [tokens, hidden]
    chosen: Tensor,  # [tokens, experts a token]
    weights: Tensor,  # [tokens, experts a token]
) -> Tensor:
    """The forward of transformers' experts modules, once both stacked weights are `FrozenStack`s."""
    up = getattr(experts, up_name)
    activation = expert_gate(experts) if up_name == "gate_up_proj" else experts.act_fn

    order = sort_into_groups(chosen, up.count)
    groups = Groups(order.groups, order.bounds)

    rows = _Reordered.apply(hidden_states, order.tokens, order.places.view(chosen.shape))  # [rows, hidden]
    rows = activation(up(rows, getattr(experts, f"{up_name}_bias", None), groups))
    rows = experts.down_proj(rows, getattr(experts, "down_proj_bias", None), groups)
    rows = _Reordered.apply(rows, order.places, order.choices[:, None])
    return (rows.unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(hidden_states.dtype)
