"""Which stacked experts and routers a target names. The rules are PEFT's, so that one config trains the same there."""

from typing import Any

from torch import nn

from loratune.config import Config
from loratune.errors import InputError
from loratune.model.conversion import is_router, lora_scale
from loratune.model.experts import FrozenStack, ParameterLora, RouterLora
from loratune.model.modules import FrozenModule, LoraSettings
from loratune.system.internals import peft_expert_targets
from loratune.weights.layout import Layout

# What experts' linear layers were called before transformers stacked them, and fused the first two.
_GATE_HALF = ("gate_proj", "w1")
_UP_HALF = ("up_proj", "w3")
_OLD_NAMES = {"gate_up_proj": _GATE_HALF + _UP_HALF, "down_proj": ("w2",)}


def key_that_freezes_experts(config: Config) -> str | None:
    """PEFT has no DoRA or dropout for an adapter on a bare parameter."""
    return next((key for key in ("freeze_experts", "use_dora", "lora_dropout") if getattr(config, key)), None)


def _is_bare_router(model: nn.Module, name: str, module: nn.Module) -> bool:
    if isinstance(module, FrozenModule | nn.Linear | nn.Embedding):
        return False
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.ndim == 2 and is_router(model, name)


class ExpertTargets:
    """Collects what the targets name among a converted model's stacks and routers, and then adapts those."""

    def __init__(self, model: Any, config: Config, layout: Layout, lora: LoraSettings) -> None:
        self._config = config
        self._layout = layout
        self._by_name: dict[str, ParameterLora] = {}  # a stack is here under its old names too
        for name, module in model.named_modules():
            if isinstance(module, FrozenStack):
                parent, _, own = name.rpartition(".")
                for alias in (own, *_OLD_NAMES.get(own, ())):
                    self._by_name[f"{parent}.{alias}"] = module
            elif _is_bare_router(model, name, module):
                self._by_name[name] = RouterLora(name, module, lora)

        self._implied: list[str] = []  # short names that reach experts even where linear layers have them too
        if self._by_name and not key_that_freezes_experts(config):
            self._implied = peft_expert_targets(model.config.model_type)
        self._named_as: dict[ParameterLora, set[str]] = {}
        self._required: set[ParameterLora] = set()

    @property
    def stack_names(self) -> list[str]:
        """Targets that name the stacks and nothing else."""
        stacks = [each for each in self._by_name.values() if isinstance(each, FrozenStack)]
        return sorted({".".join(stack.parameter_name.split(".")[-2:]) for stack in stacks})

    def _take(self, target: str) -> list[ParameterLora]:
        parent, _, own = target.rpartition(".")
        full_names = self._layout.current_name(target), f"{self._layout.current_name(parent)}.{own}"
        names = [name for name in self._by_name if name in full_names or name.endswith(f".{target}")]
        for name in names:
            self._named_as.setdefault(self._by_name[name], set()).add(name.rpartition(".")[2])
        return [self._by_name[name] for name in names]

    def take_implied(self, target: str) -> None:
        """For a target that matches linear layers."""
        for name in self._implied:
            if target in (name, "all-linear"):
                self._take(name)

    def take_named(self, target: str) -> bool:
        """For a target that matches no linear layer. Says whether it matches here."""
        found = self._take(target)
        key = key_that_freezes_experts(self._config)
        if found and key:
            problem = "keeps those frozen" if key == "freeze_experts" else "does not work on those, in PEFT either"
            raise InputError(
                f"The target module `{target}` names stacked experts or a router, and `{key}` {problem}. "
                f"Remove `{key}`, or train without that target."
            )
        self._required.update(found)
        return bool(found)

    def add_adapters(self) -> None:
        chosen = []
        by_halves = False
        for module, names in self._named_as.items():
            is_fused = module.parameter_name.endswith(".gate_up_proj")
            has_both = bool(names.intersection(_GATE_HALF) and names.intersection(_UP_HALF))
            by_halves |= has_both
            if not is_fused or has_both or "gate_up_proj" in names:
                chosen.append(module)
            elif module in self._required:
                raise InputError(
                    f"`{min(names)}` is half of the experts' fused gate_up_proj, which takes one adapter. "
                    "Name both halves in `target_modules`, or neither."
                )
        for module in chosen:
            if by_halves and module.parameter_name.endswith(".gate_up_proj"):
                # One adapter stands for two, so it has both their ranks.
                module.rank = 2 * self._config.lora_r
                module.scale = lora_scale(2 * self._config.lora_alpha, module.rank, self._config.use_rslora)
            module.add_adapter()
