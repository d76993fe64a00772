"""From a gradient to new weights: the schedule, clipping and AdamW."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from loratune.config import Config
from loratune.model.adapters.files import Key
from loratune.system.internals import scale_all


def learning_rate(config: Config, step: int, total: int) -> float:
    """Steps count from 1. Warm-up ends at the full rate, and decay ends one step short of zero."""
    warmup = math.ceil(config.warmup_steps * total) if config.warmup_steps < 1 else int(config.warmup_steps)
    if step <= warmup:
        return config.learning_rate * step / warmup
    done = (step - warmup - 1) / (total - warmup)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.learning_rate * shares[config.lr_scheduler_type]


class Updater:
    """AdamW with clipping, on the adapters by name."""

    def __init__(self, config: Config, parameters: dict[str, nn.Parameter]) -> None:
        self._parameters = parameters
        self._max_norm = config.max_grad_norm
        options: dict[str, Any] = {
            "lr": config.learning_rate,
            "betas": (config.adam_beta1, config.adam_beta2),
            "eps": config.adam_epsilon,
            "weight_decay": config.weight_decay,
        }
        # As in transformers' Trainer, norms and biases do not decay.
        kept = {name for name, own in parameters.items() if own.ndim == 1 and Key.parse(name).base_tensor}
        groups: list[dict[str, Any]] = [{"params": [own for name, own in parameters.items() if name not in kept]}]
        if kept:
            groups.append({"params": [own for name, own in parameters.items() if name in kept], "weight_decay": 0})
        if config.optimizer == "adamw_8bit":
            from bitsandbytes.optim import AdamW8bit

            self._optimizer = AdamW8bit(groups, **options)
        else:
            fused = all(parameter.device.type in ("cpu", "cuda") for parameter in parameters.values())
            self._optimizer = torch.optim.AdamW(groups, fused=fused, **options)
        # Always present, so that memory is the same at every step and an unused adapter is alike on every placement.
        for parameter in parameters.values():
            parameter.grad = torch.zeros_like(parameter)

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]

    def zero(self) -> None:
        """Zero the gradients in place."""
        self._optimizer.zero_grad(set_to_none=False)

    def gradient_norm(self) -> Tensor:
        """Over all adapters, left on the device."""
        return nn.utils.get_total_norm(self._gradients())

    def apply(self, rate: float, norm: float, loss_scale: float) -> None:
        """Unscale and clip the gradient, and step. `norm` is the gradient's, without the loss scale."""
        clipping = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        factor = clipping / loss_scale
        if factor != 1:
            scale_all(self._gradients(), factor)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()

    def state(self) -> dict[str, Tensor]:
        """The optimizer's tensors where they live, by "parameter/key"."""
        state = {}
        for name, parameter in self._parameters.items():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                tensor = torch.as_tensor(value)
                # The 8-bit optimizer's code tables are shared, and a file cannot hold one tensor under two names.
                state[f"{name}/{key}"] = tensor.clone() if key.startswith("qmap") else tensor
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        """Take up what `state` returned, on this run's devices."""
        counts_in_tensors = isinstance(self._optimizer, torch.optim.AdamW)
        for stored, value in state.items():
            name, _, key = stored.rpartition("/")
            parameter = self._parameters[name]
            is_number = key == "step" and not counts_in_tensors
            self._optimizer.state[parameter][key] = int(value) if is_number else value.to(parameter.device, copy=True)
