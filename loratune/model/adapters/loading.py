"""Put a stored adapter's values into a network, or refuse one that was made for another model."""

import torch
from torch import Tensor

from loratune.errors import InputError
from loratune.model.adapters import files
from loratune.model.adapters.files import Key
from loratune.model.adapters.parameters import named_adapters, tied_keys
from loratune.model.network import Network
from loratune.weights.checkpoint import Weights
from loratune.weights.layout import Layout

_ROWS_COMPARED_AT_ONCE = 1024


def with_current_names(layout: Layout, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """An adapter's tensors, or an optimizer's (`key/moment`), under the names that this model's modules have.

    A file may have the names of the model's text-only class, or those of an older transformers.
    """
    renamed = {}
    for stored_key, tensor in tensors.items():
        key, slash, moment = stored_key.partition("/")
        module, part = Key.parse(key)
        owner = module.removesuffix(files.INNER)
        current = layout.current_name(owner) + module.removeprefix(owner)
        renamed[f"{Key(current, part)}{slash}{moment}"] = tensor
    return renamed


def _trained_tensors(network: Network, adapter: str, shapes_only: bool = False) -> dict[str, Tensor]:
    tensors = with_current_names(network.layout, files.read_adapter(adapter, shapes_only))
    copied = files.copied_keys(files.read_settings(adapter), network.layout)
    frozen = {key for key in tensors if Key.parse(key).base_tensor in network.layout.tensors} - copied
    unused = frozen | tied_keys(network).keys()
    return {key: tensor for key, tensor in tensors.items() if key not in unused}


def _stored_token_ids(network: Network, adapter: str, table: str) -> list[int]:
    return files.token_ids_of_table(files.read_settings(adapter), network.layout, table)


def _differences(network: Network, adapter: str) -> list[str]:
    own = named_adapters(network)
    found = _trained_tensors(network, adapter, shapes_only=True)
    differences = []
    for key, tensor in found.items():
        if key not in own:
            differences.append(f"the model has no place for {key}")
            continue
        shape = tuple(own[key].shape)
        module, part = Key.parse(key)
        if part == files.TOKEN_ROWS:
            ids = _stored_token_ids(network, adapter, module)
            shape = (len(ids), shape[1])
            if not set(ids) <= set(network.spec.new_token_ids):
                differences.append(f"it trains the tokens {ids}, not {list(network.spec.new_token_ids)}")
        if part in files.COPIED_PARTS and set(range(len(tensor), shape[0])) <= set(network.spec.new_token_ids):
            shape = (min(len(tensor), shape[0]), *shape[1:])  # a run may add rows to a table that is trained whole
        if tuple(tensor.shape) != shape:
            differences.append(f"{key} is {tuple(tensor.shape)}, not {shape}")
    # A run may add new tokens and `modules_to_save` to an adapter that has none.
    needed = [key for key in own if Key.parse(key).part not in (files.TOKEN_ROWS, *files.COPIED_PARTS)]
    needed += sorted(files.copied_keys(files.read_settings(adapter), network.layout) - tied_keys(network).keys())
    return differences + [f"it lacks {key}" for key in needed if key not in found]


def check_adapter(network: Network, adapter: str) -> None:
    """Refuse an adapter whose names, shapes or tokens are not this network's. Reads none of its values."""
    differences = _differences(network, adapter)
    if differences:
        raise InputError(
            f"The adapter {adapter} was made for another model or other settings: {differences[0]} "
            f"({len(differences)} such differences). Use the `model`, `target_modules` and `new_tokens` that it was "
            "trained with."
        )


def _equal_but_for_rounding(saved: Tensor, base: Tensor) -> bool:
    """The base may have been loaded in any precision before its tensor was saved."""
    precisions = (torch.float32, torch.bfloat16, torch.float16)
    chunks = zip(saved.split(_ROWS_COMPARED_AT_ONCE), base.split(_ROWS_COMPARED_AT_ONCE), strict=True)
    for saved_rows, base_rows in chunks:
        if not any(torch.equal(saved_rows, base_rows.to(precision).to(saved.dtype)) for precision in precisions):
            return False
    return True


def check_saved_tables(weights: Weights, adapter: str) -> None:
    """Refuse an adapter whose frozen copy of the base's embedding or head is not the base's.

    PEFT saves such a copy beside an adapter on either, and loads it over the base's. We keep the base's.
    """
    layout = weights.layout
    keys = with_current_names(layout, files.read_adapter(adapter, shapes_only=True))
    trained = files.copied_keys(files.read_settings(adapter), layout)
    base_names = {key: Key.parse(key).base_tensor or "" for key in keys if key not in trained}
    copies = {key: name for key, name in base_names.items() if weights.has(name)}
    if not copies:
        return
    tensors = with_current_names(layout, files.read_adapter(adapter))
    new_ids = {token for ids in files.trained_token_ids(files.read_settings(adapter)).values() for token in ids}
    for key, name in copies.items():
        saved = tensors[key]
        base = weights.tensor(name)
        added_rows = set(range(len(base), len(saved)))
        if added_rows <= new_ids:  # the adapter's trained rows replace these
            saved = saved[: len(base)]
        if saved.shape != base.shape or not _equal_but_for_rounding(saved, base):
            raise InputError(
                f"The adapter {adapter} holds its own {name}, which differs from the model's: it was resized or "
                "trained, or belongs to another model. Check `model`, or merge the adapter into its base with PEFT, "
                "and name the result as `model`."
            )


@torch.no_grad()
def load_adapter(network: Network, adapter: str) -> None:
    check_adapter(network, adapter)
    own = named_adapters(network)
    for key, tensor in _trained_tensors(network, adapter).items():
        module, part = Key.parse(key)
        if part == files.TOKEN_ROWS:
            for token, row in zip(_stored_token_ids(network, adapter, module), tensor, strict=True):
                own[key][network.spec.new_token_ids.index(token)].copy_(row)
        else:
            own[key][: len(tensor)].copy_(tensor)
