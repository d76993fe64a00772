"""The modules that stand in for a model's linear layers and embedding."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from loratune.kernels.adapter_copies import AdapterCopies
from loratune.kernels.dropout import Dropout
from loratune.kernels.lora import project
from loratune.kernels.low_rank import Factors, low_rank_product
from loratune.kernels.matrices.matrix import DenseMatrix, Matrix
from loratune.kernels.support import product_dtype
from loratune.model.batch import running_batch
from loratune.model.pieces.piece import running_piece
from loratune.weights.blocks import FrozenWeight


@dataclass(eq=False)
class LoraSettings:
    """Shared by all of a network's adapters."""

    rank: int
    scale: float
    dropout: float
    dora: bool
    enabled: bool = True
    copies: AdapterCopies | None = None  # set while the adapters are known not to change


def _empty(*shape: int, dtype: torch.dtype = torch.float32, trained: bool = True) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), trained)


class TokenRows(nn.Module):
    """The trained rows of new tokens, which replace an embedding's or a head's own."""

    ids: Tensor

    def __init__(self, ids: list[int], width: int) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        self.rows = _empty(len(ids), width)


class TrainedCopy(nn.Module):
    """The weight and bias of a module of `modules_to_save`, which stand in for its frozen ones."""

    def __init__(self, shape: Sequence[int], has_bias: bool) -> None:
        super().__init__()
        self.weight = _empty(*shape)
        self.bias = _empty(shape[0]) if has_bias else None

    @property
    def matrix(self) -> Matrix:
        rows, columns = self.weight.shape
        return DenseMatrix(rows, columns, self.weight.detach())

    def linear(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return project(x, [self], [None])[0]  # which casts the weight a tile at a time
        dtype = product_dtype(x)
        bias = None if self.bias is None else self.bias.to(dtype)
        return nn.functional.linear(x.to(dtype), self.weight.to(dtype), bias).to(x.dtype)


class FrozenModule(nn.Module):
    """A module with one matrix."""

    def __init__(self, frozen: FrozenWeight, dtype: torch.dtype, lora: LoraSettings) -> None:
        super().__init__()
        self.frozen = frozen
        self.dtype = dtype
        self.lora = lora
        self.token_rows: TokenRows | None = None
        self.copy: TrainedCopy | None = None  # only of an embedding or a head

    @property
    def matrix(self) -> Matrix:
        return self.frozen.matrix

    @property
    def weight(self) -> Tensor:
        """For the few models that read a layer's weight instead of calling the layer."""
        if self.trained_copy is not None:
            return self.trained_copy.weight.to(self.dtype)
        weight = self.matrix.tile(0, self.matrix.rows, self.dtype)
        return weight.T if self.frozen.transposed else weight

    @property
    def trained_rows(self) -> TokenRows | None:
        return self.token_rows if self.lora.enabled else None

    @property
    def trained_copy(self) -> TrainedCopy | None:
        return self.copy if self.lora.enabled else None


class FrozenLinear(FrozenModule):
    """A linear layer on a frozen matrix, with LoRA factors or new tokens' rows if it is given them."""

    lora_A: nn.Parameter | None  # [rank, in]
    lora_B: nn.Parameter | None  # [out, rank]
    magnitude: nn.Parameter | None  # [out], for DoRA

    def __init__(self, name: str, frozen: FrozenWeight, has_bias: bool, dtype: torch.dtype, lora: LoraSettings) -> None:
        super().__init__(frozen, dtype, lora)
        self.in_features = frozen.format.columns
        self.out_features = frozen.format.rows
        self.bias = _empty(self.out_features, dtype=dtype, trained=False) if has_bias else None
        self.lora_A = self.lora_B = self.magnitude = None
        self.name_seed = zlib.crc32(name.encode())

    def add_adapter(self) -> None:
        self.lora_A = _empty(self.lora.rank, self.in_features)
        self.lora_B = _empty(self.out_features, self.lora.rank)
        self.magnitude = _empty(self.out_features) if self.lora.dora else None

    @property
    def factors(self) -> Factors | None:
        if self.lora_A is None or self.lora_B is None or not self.lora.enabled:
            return None
        return self.lora_A, self.lora_B

    @property
    def dropout(self) -> Dropout | None:
        """This layer's dropout in the running micro-batch, if it is a training one."""
        batch = running_batch()
        if not (self.lora.dropout and batch and batch.dropout_seed):
            return None
        state = np.random.SeedSequence([*batch.dropout_seed, self.name_seed]).generate_state(1, np.uint64)
        piece = running_piece()
        return Dropout(self.lora.dropout, int(state[0]), piece.window if piece else None)

    @property
    def is_plain(self) -> bool:
        """Whether `project_together` alone computes this layer."""
        has_dora = self.factors is not None and self.magnitude is not None
        return not has_dora and self.trained_rows is None and self.trained_copy is None

    @torch.no_grad()
    def _row_norms(self, a: Tensor, b: Tensor) -> Tensor:
        tiles = (
            torch.addmm(self.matrix.tile(start, stop, torch.float32), b[start:stop], a, alpha=self.lora.scale)
            for start, stop in self.matrix.tile_ranges(a.device)
        )
        return torch.cat([tile.norm(dim=1) for tile in tiles])

    def _with_dora(self, x: Tensor, a: Tensor, b: Tensor, magnitude: Tensor) -> Tensor:
        (out,) = project(x, [self], [None])
        dropout = self.dropout
        dropped = x if dropout is None else dropout(x)
        base = out if dropout is None else project(dropped, [self], [None])[0]
        if self.bias is not None:
            base = base - self.bias
        gain = (magnitude / self._row_norms(a, b)).float()
        change = (gain - 1) * base + gain * (low_rank_product(dropped, a, b) * self.lora.scale)
        return (out + change).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if self.trained_copy is not None:
            return self.trained_copy.linear(x)
        factors = self.factors
        if factors and self.magnitude is not None:
            out = self._with_dora(x, *factors, self.magnitude)
        else:
            (out,) = project_together(x, [self])
        new = self.trained_rows
        if new is None:
            return out
        logits = x.float() @ new.rows.T
        if self.bias is not None:
            logits = logits + self.bias[new.ids]
        return out.index_copy(-1, new.ids, logits.to(x.dtype))


def project_together(
    x: Tensor, linears: list[FrozenLinear], gated: tuple[Tensor, str] | None = None, with_values: bool = True
) -> list[Tensor]:
    """Base and LoRA of layers that share an input and a format. The options are as in `project`."""
    lora = linears[0].lora
    factors = [linear.factors for linear in linears]
    dropouts = [linear.dropout for linear in linears if linear.factors]
    in_use = [dropout for dropout in dropouts if dropout]
    return project(x, linears, factors, lora.scale, gated, in_use, lora.copies, with_values)


class FrozenEmbedding(FrozenModule):
    """An embedding on a frozen table, with LoRA factors or new tokens' rows if it is given them."""

    def __init__(
        self, name: str, frozen: FrozenWeight, original: nn.Embedding, dtype: torch.dtype, lora: LoraSettings
    ) -> None:
        super().__init__(frozen, dtype, lora)
        self.lora_A: nn.Parameter | None = None  # [rank, vocabulary]
        self.lora_B: nn.Parameter | None = None  # [hidden, rank]
        self.name_seed = zlib.crc32(name.encode())
        self.num_embeddings = frozen.format.rows
        self.embedding_dim = frozen.format.columns
        # transformers takes a model's dtype and device from its first parameter.
        self.anchor = _empty(0, dtype=dtype, trained=False)
        self.padding_idx = original.padding_idx
        original.padding_idx = None  # it would point into the small table that `forward` gives it
        del original.weight
        self.original = original

    def add_adapter(self) -> None:
        self.lora_A = _empty(self.lora.rank, self.num_embeddings)
        self.lora_B = _empty(self.embedding_dim, self.lora.rank)

    def forward(self, ids: Tensor) -> Tensor:
        flat = ids.reshape(-1)
        if self.trained_copy is None:
            rows = self.matrix.take(flat).to(self.dtype)
        else:
            rows = nn.functional.embedding(flat, self.trained_copy.weight, self.padding_idx).to(self.dtype)
        if self.lora_A is not None and self.lora_B is not None and self.lora.enabled:
            change = nn.functional.embedding(flat, self.lora_A.T) @ self.lora_B.T  # [tokens, hidden]
            rows = (rows + change * self.lora.scale).to(self.dtype)
        new = self.trained_rows
        if new is not None:
            matches = flat[:, None] == new.ids  # [tokens, new tokens]
            rows = torch.where(matches.any(1, keepdim=True), (matches.float() @ new.rows).to(self.dtype), rows)
        if type(self.original) is nn.Embedding:
            return rows.view(*ids.shape, -1)
        # A subclass may scale its rows, so it looks them up again in a table of just these.
        self.original.weight = rows
        try:
            return self.original(torch.arange(len(flat), device=ids.device).view(ids.shape))
        finally:
            del self.original.weight
