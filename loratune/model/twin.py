"""A tiny model with random weights and each kind of layer that a config has."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from loratune.model.shrink import narrowed, shortened
from loratune.model.surgery import decoder_layers

_MOST_PARAMETERS = 60_000_000
_FEWEST_LAYERS = 3  # a first, a middle and a last


class NoTwin(Exception):
    """The config cannot be made tiny."""


def _build(kind: Any, values: dict[str, Any], remote_code: bool) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(
        kind.from_dict(copy.deepcopy(values)),
        dtype=torch.float32,
        attn_implementation="eager",
        trust_remote_code=remote_code,
    )


def _layer_kinds(model: Any) -> list[str]:
    """What tells layers apart: their modules, shapes and switches, and the config's entries for each."""
    layers = list(decoder_layers(model).values())
    values = model.config.get_text_config(decoder=True).to_dict().values()
    lists = [value for value in values if isinstance(value, list) and len(value) == len(layers) > _FEWEST_LAYERS]
    lists = [value for value in lists if 1 < len(set(map(str, value))) <= 4]  # more values than that are no kinds

    def describe(module: nn.Module) -> Any:
        switches = [(name, own) for name, own in vars(module).items() if isinstance(own, bool | str | None)]
        return type(module), switches, [parameter.shape for parameter in module.parameters(recurse=False)]

    return [
        repr([[describe(module) for module in layer.modules()], [value[index] for value in lists]])
        for index, layer in enumerate(layers)
    ]


def _depths(kinds: list[str]) -> list[int]:
    """The fewest first layers that have every kind and end as the model does; then all of them."""
    enough = (
        depth
        for depth in range(_FEWEST_LAYERS, len(kinds))
        if set(kinds[:depth]) == set(kinds) and kinds[depth - 1] == kinds[-1]
    )
    return [depth, len(kinds)] if (depth := next(enough, 0)) else [len(kinds)]


@torch.no_grad()
def randomize(model: nn.Module, storage: torch.dtype) -> None:
    """Activations of about 1, so that caps and scales show, and no weight at a neutral 0 or 1.

    Gains are halved: a deep stack with sharp attention would magnify rounding until it looked like a fault.
    """
    for parameter in model.parameters():
        if parameter.is_floating_point():
            noise = torch.randn_like(parameter)
            values = (
                noise * parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else parameter.nan_to_num() / 2 + noise / 8
            )
            parameter.copy_(values.to(storage))


def _candidates(model_config: Any, remote_code: bool, failures: list[Exception]) -> Iterator[dict[str, Any]]:
    values = {key: value for key, value in model_config.to_dict().items() if key != "quantization_config"}
    for divisor in (4, 1):
        try:
            narrow = narrowed(values, divisor)
            with torch.device("meta"):
                kinds = _layer_kinds(_build(type(model_config), narrow, remote_code))
        except Exception as error:
            failures.append(error)
            continue
        for depth in _depths(kinds):
            yield narrow if depth == len(kinds) else shortened(narrow, len(kinds), depth)


def build_twin(model_config: Any, remote_code: bool = False, storage: torch.dtype = torch.float32) -> tuple[Any, Any]:
    """Its config, and the fp32 model with weights that `storage` holds exactly. Draws from the global generator."""
    failures: list[Exception] = []
    for values in _candidates(model_config, remote_code, failures):
        try:
            with torch.device("meta"):
                size = _build(type(model_config), values, remote_code).num_parameters()
            if size > _MOST_PARAMETERS:
                raise NoTwin(f"it still has {size:,} parameters")
            model = _build(type(model_config), values, remote_code).eval()
            randomize(model, storage)
            with torch.no_grad():
                if not model(input_ids=torch.arange(4, 15)[None], use_cache=False).logits.isfinite().all():
                    raise NoTwin("its logits are not finite")
            return type(model_config).from_dict(values), model
        except Exception as error:  # a model's own code may raise anything at sizes that it does not expect
            failures.append(error)
    raise NoTwin(brief(failures[0])) from failures[0]


def brief(error: Exception) -> str:
    return " ".join(str(error).split())[:160] or type(error).__name__
