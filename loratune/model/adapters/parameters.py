"""A network's trained parameters: their names, and their first values."""

import numpy as np
import torch
from torch import Tensor, nn

from loratune.model.adapters import files
from loratune.model.adapters.files import Key
from loratune.model.experts import ParameterLora
from loratune.model.modules import FrozenEmbedding, FrozenLinear, FrozenModule, TokenRows, TrainedCopy
from loratune.model.network import Network
from loratune.model.targets.whole_modules import CopiedNorm
from loratune.weights.blocks import FrozenWeight
from loratune.weights.checkpoint import Weights


def adapted_modules(network: Network) -> dict[str, FrozenLinear | FrozenEmbedding]:
    """The modules that have LoRA factors, by name."""
    return {
        name: module
        for name, module in network.model.named_modules()
        if isinstance(module, FrozenLinear | FrozenEmbedding) and module.lora_A is not None
    }


def adapted_parameters(network: Network) -> dict[str, ParameterLora]:
    """The stacks of experts and the routers' weights that have LoRA factors, by the module in PEFT's key for them."""
    adapted: dict[str, ParameterLora] = {}
    for module in network.model.modules():
        if isinstance(module, ParameterLora) and module.lora_A is not None:
            owner = module.parameter_name.rpartition(".")[0]
            if owner in adapted:
                adapted[owner + files.INNER] = adapted.pop(owner)
            adapted[owner] = module
    return adapted


def token_tables(network: Network) -> dict[str, TokenRows]:
    """New tokens' rows, by their table's name. A tied head shares the embedding's rows, and is not listed."""
    tables: dict[str, TokenRows] = {}
    for name, module in network.model.named_modules():
        if isinstance(module, FrozenModule) and module.token_rows and module.token_rows not in tables.values():
            tables[name] = module.token_rows
    return tables


def trained_copies(network: Network) -> dict[str, TrainedCopy]:
    """Those of `modules_to_save`, by their module's name. A head that shares the embedding's is not listed."""
    copies: dict[str, TrainedCopy] = {}
    for name, module in network.model.named_modules():
        if isinstance(module, FrozenModule | CopiedNorm) and module.copy and module.copy not in copies.values():
            copies[name] = module.copy
    return copies


def tied_keys(network: Network) -> dict[str, str]:
    """Where the head shares the embedding's copy, PEFT's file has it twice: the embedding's key, by the head's."""
    names: dict[TrainedCopy, str] = {copy: name for name, copy in trained_copies(network).items()}
    return {
        str(Key(name, "weight")): str(Key(names[module.copy], "weight"))
        for name, module in network.model.named_modules()
        if isinstance(module, FrozenModule) and module.copy and names[module.copy] != name
    }


def named_adapters(network: Network) -> dict[str, nn.Parameter]:
    """Every trained parameter, under PEFT's key for it."""
    named = {str(Key(name, files.TOKEN_ROWS)): table.rows for name, table in token_tables(network).items()}
    for name, module in adapted_modules(network).items():
        if isinstance(module, FrozenEmbedding):
            parts = {files.EMBEDDING_A: module.lora_A, files.EMBEDDING_B: module.lora_B}
        else:
            parts = {files.LORA_A: module.lora_A, files.LORA_B: module.lora_B, files.MAGNITUDE: module.magnitude}
        for part, parameter in parts.items():
            if parameter is not None:
                named[str(Key(name, part))] = parameter
    for name, adapted in adapted_parameters(network).items():
        assert adapted.lora_A is not None and adapted.lora_B is not None
        named[str(Key(name, files.LORA_A))] = adapted.lora_A
        named[str(Key(name, files.LORA_B))] = adapted.lora_B
    for name, copy in trained_copies(network).items():
        for part, parameter in copy.named_parameters():
            named[str(Key(name, part))] = parameter
    return named


def _initialize_a(module: FrozenLinear | ParameterLora, random: np.random.Generator) -> None:
    assert module.lora_A is not None
    uniform = random.random(module.lora_A.shape, dtype=np.float32)
    module.lora_A.copy_(torch.from_numpy(2 * uniform - 1) / module.in_features**0.5)


def _initialize_linear(module: FrozenLinear, random: np.random.Generator, weights: Weights) -> None:
    _initialize_a(module, random)
    if module.magnitude is not None:
        norms = [rows.float().norm(dim=1) for _, rows in weights.row_chunks(module.frozen)]
        module.magnitude.copy_(torch.cat(norms))


def _initialize_embedding(module: FrozenEmbedding, random: np.random.Generator) -> None:
    """Here it is A that stays at zero."""
    assert module.lora_B is not None
    module.lora_B.copy_(torch.from_numpy(random.standard_normal(module.lora_B.shape, dtype=np.float32)))


def _average_row(frozen: FrozenWeight, weights: Weights) -> Tensor:
    total = torch.zeros(frozen.format.columns)
    for _, rows in weights.row_chunks(frozen):
        total += rows.float().sum(0)
    return total / frozen.stored_rows


def _initialize_token_rows(table: TokenRows, ids: tuple[int, ...], frozen: FrozenWeight, weights: Weights) -> None:
    """A row that the checkpoint has keeps its value. A row past its end starts as the average token."""
    read = weights.row_reader(frozen)
    mean = _average_row(frozen, weights)
    for row, token in zip(table.rows, ids, strict=True):
        row.copy_(read(token, token + 1)[0] if token < frozen.stored_rows else mean)


def _initialize_copy(copy: TrainedCopy, name: str, module: nn.Module, weights: Weights) -> None:
    """The checkpoint's values. As above, a row past their end starts as the average token."""
    if copy.bias is not None:
        bias = weights.tensor(f"{name}.bias")
        copy.bias[: len(bias)].copy_(bias)
    if not isinstance(module, FrozenModule):
        copy.weight.copy_(weights.tensor(f"{name}.weight"))
        return
    frozen = module.frozen
    for start, rows in weights.row_chunks(frozen):
        copy.weight[start : start + len(rows)].copy_(rows)
    if frozen.stored_rows < frozen.format.rows:
        copy.weight[frozen.stored_rows :].copy_(_average_row(frozen, weights))


@torch.no_grad()
def initialize(network: Network, weights: Weights) -> None:
    """PEFT's distributions, drawn on the host from the seed and each module's name, so the same on any placement."""
    for module in adapted_modules(network).values():
        random = np.random.default_rng([network.spec.config.seed, module.name_seed])
        if isinstance(module, FrozenEmbedding):
            _initialize_embedding(module, random)
        else:
            _initialize_linear(module, random, weights)
    for adapted in adapted_parameters(network).values():
        _initialize_a(adapted, np.random.default_rng([network.spec.config.seed, adapted.name_seed]))
    for name, table in token_tables(network).items():
        frozen = network.model.get_submodule(name).frozen
        _initialize_token_rows(table, network.spec.new_token_ids, frozen, weights)
    for name, copy in trained_copies(network).items():
        _initialize_copy(copy, name, network.model.get_submodule(name), weights)
