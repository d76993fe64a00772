"""Which of a converted model's modules are trained: `target_modules`, `modules_to_save`, and `new_tokens`' rows."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from torch import nn

from loratune.config import Config
from loratune.errors import InputError
from loratune.model.conversion import is_in_tower, is_router
from loratune.model.modules import FrozenEmbedding, FrozenLinear, LoraSettings, TokenRows
from loratune.model.spec import ModelSpec
from loratune.model.targets.experts import ExpertTargets, key_that_freezes_experts
from loratune.model.targets.whole_modules import add_copy, copyable_modules, keep_tables_tied
from loratune.weights.layout import Layout

Adaptable = dict[str, FrozenLinear | FrozenEmbedding]


def _is_in_all_linear(model: Any, name: str, module: nn.Module, with_routers: bool) -> bool:
    if not isinstance(module, FrozenLinear) or module is model.get_output_embeddings():
        return False
    parent, _, own = name.rpartition(".")
    # PEFT refuses an adapter on a Mamba block's output projection, which the block's fused kernel would bypass.
    in_mamba = "mamba" in (parent + type(model.get_submodule(parent)).__name__).lower()
    if in_mamba and own == "out_proj":
        return False
    return (with_routers or not is_router(model, name)) and not is_in_tower(name)


def _ends_with(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def modules_named(target: str, names: Collection[str], layout: Layout) -> list[str]:
    """A target is the end of a module's name: of its own, or else of one that it has in other files."""
    by_own_name = [name for name in names if _ends_with(name, target)]
    if by_own_name:
        return by_own_name
    current = layout.current_name(target)
    if current in names:
        return [current]
    return [name for name in names if _ends_with(layout.checkpoint_name(name), target)]


def _matches(target: str, model: Any, adaptable: Adaptable, layout: Layout, with_routers: bool) -> list[str]:
    if target == "all-linear":
        return [name for name, module in adaptable.items() if _is_in_all_linear(model, name, module, with_routers)]
    return modules_named(target, adaptable, layout)


def _no_match(target: str, adaptable: Adaptable, stack_names: list[str], model_name: str) -> InputError:
    names = sorted({name.rpartition(".")[2] for name in adaptable}) + stack_names
    hint = "".join(f" Did you mean {name}?" for name in get_close_matches(target, names, n=1))
    return InputError(
        f"The target module `{target}` matches no linear layer of {model_name}'s text model.{hint} "
        f"Write all-linear, or any of: {', '.join(names)}."
    )


def _add_copies(model: Any, config: Config, layout: Layout, lora: LoraSettings) -> None:
    copyable = copyable_modules(model, layout)
    chosen = set()
    for target in config.modules_to_save:
        names = modules_named(target, copyable, layout)
        if not names:
            choices = sorted({name.rpartition(".")[2] for name in copyable})
            raise InputError(
                f"`modules_to_save` has `{target}`, which is not the embedding, the head or a norm of {config.model}'s "
                f"text model. Write any of: {', '.join(choices)}. If it comes from an adapter, merge that with PEFT, "
                "and name the result as `model`."
            )
        if any(getattr(copyable[name], "lora_A", None) is not None for name in names):
            raise InputError(f"`{target}` is in both `modules_to_save` and `target_modules`. Remove it from one.")
        chosen.update(names)
    for name in chosen:
        add_copy(model, name, lora)


def _add_token_rows(model: Any, ids: list[int]) -> None:
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    are_ours = isinstance(embedding, FrozenEmbedding) and isinstance(head, FrozenLinear)
    if not are_ours or embedding.lora_A is not None or head.lora_A is not None:
        raise InputError(
            "`new_tokens` needs a plain embedding and a linear head that are not in `target_modules`. "
            "Remove them from `target_modules`, or remove `new_tokens`."
        )
    is_tied = head.frozen is embedding.frozen
    if is_tied and (embedding.copy is None) != (head.copy is None):
        raise InputError(
            "This model's embedding and head are tied, so with `new_tokens`, `modules_to_save` must have both or "
            "neither. Add the other, or remove this one: the new tokens' rows are trained either way."
        )
    # A table that is trained whole has their rows already.
    if embedding.copy is None:
        embedding.token_rows = TokenRows(ids, embedding.embedding_dim)
    if head.copy is None:
        head.token_rows = embedding.token_rows if is_tied else TokenRows(ids, head.in_features)


def add_adapters(model: Any, spec: ModelSpec, layout: Layout, lora: LoraSettings) -> None:
    """Give the converted model its trained parameters, still empty. A target that matches nothing is refused."""
    config = spec.config
    adaptable: Adaptable = {
        name: module for name, module in model.named_modules() if isinstance(module, FrozenLinear | FrozenEmbedding)
    }
    experts = ExpertTargets(model, config, layout, lora)
    with_routers = key_that_freezes_experts(config) is None
    for target in config.target_modules:
        names = _matches(target, model, adaptable, layout, with_routers)
        if names:
            experts.take_implied(target)
        elif not experts.take_named(target):
            raise _no_match(target, adaptable, experts.stack_names, config.model)
        for name in names:
            if config.use_dora and isinstance(adaptable[name], FrozenEmbedding):
                raise InputError(
                    f"loratune does not train DoRA on an embedding. Remove `{target}` from `target_modules`, "
                    "or remove `use_dora`."
                )
            adaptable[name].add_adapter()
    experts.add_adapters()
    if config.modules_to_save:
        _add_copies(model, config, layout, lora)
    if config.ensure_weight_tying:
        keep_tables_tied(model)
    if spec.new_token_ids:
        _add_token_rows(model, list(spec.new_token_ids))
