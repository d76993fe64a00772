"""The tensors of a base model with its adapter folded in, each computed a few rows at a time when it is written.

They keep the base's own names, so whatever reads the base reads the result.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from loratune.errors import InputError
from loratune.export.shard_writer import Pending
from loratune.kernels.grouped_lora import factors_by_expert
from loratune.model.adapters import check_saved_tables, files, with_current_names
from loratune.model.adapters.files import Key
from loratune.model.adapters.settings import refuse_unsupported
from loratune.model.conversion import is_conv1d, lora_scale
from loratune.model.spec import ModelSpec, plain_skeleton
from loratune.weights import prequantized
from loratune.weights.checkpoint import Weights
from loratune.weights.layout import Layout
from loratune.weights.source import fetch_weights

_CHUNK_ELEMENTS = 2**22


@dataclass
class Change:
    """What training did to one matrix, whose rows are output features or tokens."""

    scale: float
    token_ids: tuple[int, ...]
    a: Tensor | None = None  # [rank, columns]
    b: Tensor | None = None  # [rows, rank]
    magnitude: Tensor | None = None  # [rows]
    token_rows: Tensor | None = None  # [token ids, columns]

    def fits(self, *shape: int) -> bool:
        rows, columns = shape
        if self.a is None or self.b is None:
            return self.token_rows is not None and self.token_rows.shape == (len(self.token_ids), columns)
        return len(self.b) == rows and self.a.shape[1] == columns

    def apply(self, start: int, rows: Tensor) -> Tensor:
        """The matrix's rows from `start` on, changed, in fp32 or wider."""
        stop = start + len(rows)
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        if self.a is not None and self.b is not None:
            rows = torch.addmm(rows, self.b[start:stop].to(rows), self.a.to(rows), alpha=self.scale)
        if self.magnitude is not None:
            rows = rows * (self.magnitude[start:stop] / rows.norm(dim=1))[:, None]
        if self.token_rows is not None:
            for token, row in zip(self.token_ids, self.token_rows, strict=True):
                if start <= token < stop:
                    rows[token - start] = row
        return rows


@dataclass
class StackChange(Change):
    """What training did to a stack of experts' matrices. `a` and `b` are in PEFT's layout, and a row is an expert."""

    rank: int = 1
    transposed: bool = False  # each matrix is [in, out]

    def fits(self, *shape: int) -> bool:
        if self.a is None or self.b is None:
            return False
        count = len(self.a) // self.rank
        sizes = (self.a.shape[1], len(self.b)) if self.transposed else (len(self.b), self.a.shape[1])
        return shape == (count, *sizes) and len(self.a) == self.b.shape[1] == count * self.rank

    def apply(self, start: int, rows: Tensor) -> Tensor:
        assert self.a is not None and self.b is not None
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        each_a, each_b = factors_by_expert(self.a, self.b, len(self.a) // self.rank)
        a = each_a[start : start + len(rows)].to(rows)  # [experts, rank, in]
        b = each_b[start : start + len(rows)].to(rows)  # [experts, rank, out]
        left, right = (a, b) if self.transposed else (b, a)
        return torch.baddbmm(rows, left.mT, right, alpha=self.scale)


@dataclass
class Replacement(Change):
    """A tensor of `modules_to_save`, which takes the place of the base's."""

    trained: Tensor = field(kw_only=True)

    def fits(self, *shape: int) -> bool:
        return self.trained.shape == shape

    def apply(self, start: int, rows: Tensor) -> Tensor:
        return self.trained[start : start + len(rows)]


def _stack_change(model: nn.Module, name: str, parts: dict[str, Tensor], settings: dict[str, Any]) -> StackChange:
    times = 2 if name.endswith(".gate_up_proj") and files.doubles_fused_rank(settings) else 1
    rank = times * settings["r"]
    scale = lora_scale(times * settings["lora_alpha"], rank, settings.get("use_rslora", False))
    experts = dict(model.named_modules()).get(name.rpartition(".")[0])
    transposed = getattr(experts, "is_transposed", False)
    return StackChange(scale, (), parts.get(files.LORA_A), parts.get(files.LORA_B), rank=rank, transposed=transposed)


def _read_changes(model: nn.Module, layout: Layout, adapter: str) -> dict[str, Change]:
    """By the tensor's name in the model."""
    settings = files.read_settings(adapter)
    refuse_unsupported(adapter, settings)
    scale = lora_scale(settings["lora_alpha"], settings["r"], settings.get("use_rslora", False))
    by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
    changes: dict[str, Change] = {}
    copied = files.copied_keys(settings, layout)
    for stored_key, tensor in with_current_names(layout, files.read_adapter(adapter)).items():
        key = Key.parse(stored_key)
        if key.part in files.TRAINED_PARTS:
            by_module[key.module][key.part] = tensor
        elif stored_key in copied:
            copied.remove(stored_key)
            changes[f"{key.module}.{key.part}"] = Replacement(scale, (), trained=tensor)
        elif key.base_tensor not in layout.tensors:
            raise InputError(
                f"The adapter in {adapter} holds {stored_key}, which loratune does not merge. Use PEFT to merge it."
            )
    if not by_module:
        raise InputError(f"The adapter in {adapter} holds no weights. Copy it again, or train again.")
    if copied:
        raise InputError(f"The adapter in {adapter} lacks {min(copied)}. Copy it again, or train again.")

    stacks = files.stacks_by_module(settings, by_module)
    for module, parts in by_module.items():
        if module in stacks:
            changes[stacks[module]] = _stack_change(model, stacks[module], parts, settings)
            continue
        change = Change(
            scale,
            tuple(files.token_ids_of_table(settings, layout, module)),
            a=parts.get(files.LORA_A),
            b=parts.get(files.LORA_B),
            magnitude=parts.get(files.MAGNITUDE),
            token_rows=parts.get(files.TOKEN_ROWS),
        )
        if files.EMBEDDING_A in parts and files.EMBEDDING_B in parts:
            if change.magnitude is not None:
                raise InputError(f"The adapter in {adapter} has DoRA on an embedding. Use PEFT to merge it.")
            # An embedding's rows are its inputs, so the factors trade places.
            change.a = parts[files.EMBEDDING_B].T
            change.b = parts[files.EMBEDDING_A].T
        changes[f"{module}.weight"] = change
    return changes


class MergedWeights:
    """Describes each tensor of the merged model, and computes it when asked."""

    def __init__(self, spec: ModelSpec, run_dir: Path) -> None:
        self._model = plain_skeleton(spec)
        self._layout = Layout(self._model)
        self.base = Weights(fetch_weights(spec.config), self._layout)
        self._changes = _read_changes(self._model, self._layout, str(run_dir))
        self._float_dtype = spec.model_config.dtype or torch.bfloat16  # of weights that were stored quantized
        self._transposed = {f"{name}.weight" for name, module in self._model.named_modules() if is_conv1d(module)}
        # A stack is stored as a key for each expert, and the keys of a layer's two stacks alternate.
        self._reverted = lru_cache(maxsize=2)(self._revert)

        names = {module: name for name, module in self._model.named_modules()}
        embedding = f"{names.get(self._model.get_input_embeddings())}.weight"
        head = f"{names.get(self._model.get_output_embeddings())}.weight"
        self._tables = (embedding, head)
        self._least_rows: dict[str, int] = {}
        if spec.new_token_ids:
            head_bias = head.removesuffix("weight") + "bias"
            self._least_rows = dict.fromkeys((embedding, head, head_bias), spec.vocab_size)
        self._check_fit(spec, run_dir)

        # Tied tables share new tokens' rows, and with `ensure_weight_tying` a copy. Any other change parts them.
        changed_tables = [name for name in self._tables if name in self._changes]
        is_tied = head in self._layout.tied_names(embedding)
        changes_one_alone = any(self._changes[name].token_rows is None for name in changed_tables)
        self.unties = is_tied and changes_one_alone and not files.ties_copies(files.read_settings(str(run_dir)))
        if is_tied and embedding in self._changes and self._changes[embedding].token_rows is not None:
            self._changes.setdefault(head, self._changes[embedding])

    def _check_fit(self, spec: ModelSpec, run_dir: Path) -> None:
        for name, change in self._changes.items():
            has_its_tokens = change.token_rows is None or set(change.token_ids) <= set(spec.new_token_ids)
            if not self.base.has(name) or not change.fits(*self._shape(name)) or not has_its_tokens:
                raise InputError(
                    f"The adapter in {run_dir} does not fit {name} of {spec.config.model}. "
                    "Use the `model` and `new_tokens` that it was trained with."
                )
        self.base.check(list(self._changes))
        check_saved_tables(self.base, str(run_dir))

    def _shape(self, name: str) -> tuple[int, ...]:
        """[rows, columns], as a change sees the matrix."""
        shape = tuple(self._layout.tensors[name].shape)
        if isinstance(self._changes[name], Replacement):
            return (max(shape[0], self._least_rows.get(name, 0)), *shape[1:])
        return shape[::-1] if name in self._transposed else shape

    def _changed(self, name: str | None, start: int, rows: Tensor) -> Tensor:
        return self._changes[name].apply(start, rows) if name in self._changes else rows

    def _whole(self, name: str) -> Tensor:
        """A merged tensor, in the model's own layout."""
        tensor = self.base.tensor(name)
        if name in self._transposed and not isinstance(self._changes.get(name), Replacement):
            return self._changed(name, 0, tensor.T).T
        return self._changed(name, 0, tensor)

    def _revert(self, *names: str) -> dict[str, Tensor]:
        """These merged tensors, under the checkpoint's keys and in its layout."""
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self._model, {name: self._whole(name) for name in names})

    def _converted(self, key: str, names: list[str]) -> Iterator[Tensor]:
        """transformers splits, joins or permutes this key as it loads, so merge in its layout and convert back."""
        reverted = self._reverted(*names)
        found = [tensor for name, tensor in reverted.items() if name.endswith(key) or key.endswith(name)]
        if len(found) != 1 or found[0].shape != self.base.stored[key].shape:
            raise InputError(f"transformers cannot write {names[0]} back as {key}. Merge this adapter with PEFT.")
        yield found[0]

    def _dequantized(self, key: str, name: str | None) -> Iterator[Tensor]:
        matrix = prequantized.read_quantized(self.base.stored, key)  # rows are output features, even for Conv1D
        whole = self._changed(name, 0, matrix.tile(0, matrix.rows, torch.float32))
        yield whole.T if name in self._transposed else whole

    def _chunks(self, key: str, name: str | None, shape: tuple[int, ...]) -> Iterator[Tensor]:
        stored = self.base.stored[key]
        if name in self._changes and name in self._transposed:
            yield self._whole(name)
            return
        if not stored.shape or not math.prod(stored.shape):
            yield stored.read()
            return
        stored_rows = stored.shape[0]
        step = max(1, _CHUNK_ELEMENTS // math.prod(stored.shape[1:]))
        if stored.offset is None:  # a tensor that torch must unpack is read whole, once
            step = stored_rows
        for start in range(0, stored_rows, step):
            yield self._changed(name, start, stored.rows(start, start + step))
        if shape[0] > stored_rows:
            yield self._changed(name, stored_rows, torch.zeros(shape[0] - stored_rows, *shape[1:]))

    def _pending(self, key: str, name: str | None, written_as: str) -> Pending:
        """From the checkpoint's `key`, which is the model's tensor `name`. With no name it is only copied."""
        if prequantized.is_quantized(self.base.stored, key):
            matrix = prequantized.read_quantized(self.base.stored, key)
            sizes = (matrix.columns, matrix.rows) if name in self._transposed else (matrix.rows, matrix.columns)
            return Pending(written_as, sizes, self._float_dtype, partial(self._dequantized, key, name))
        stored = self.base.stored[key]
        shape = stored.shape
        if name in self._least_rows:
            shape = (max(shape[0], self._least_rows[name]), *shape[1:])
        return Pending(written_as, shape, stored.dtype, partial(self._chunks, key, name, shape))

    def _from_key(self, key: str, names: list[str]) -> Pending:
        """`names` are the model's tensors that this key goes into."""
        if not names:
            return self._pending(key, None, key)
        if self.base.plain(names[0]):
            return self._pending(key, names[0], key)
        if any(name in self._changes for name in names):
            stored = self.base.stored[key]
            return Pending(key, stored.shape, stored.dtype, partial(self._converted, key, names))
        return self._pending(key, None, key)

    def tensors(self) -> list[Pending]:
        """One for each of the checkpoint's, and one more where the head is untied."""
        names_by_key = defaultdict(list)
        for name, recipe in self.base.recipes.items():
            for key in recipe.keys:
                names_by_key[key].append(name)
        keys = [key for key in self.base.stored if not prequantized.is_companion(key)]
        tensors = [self._from_key(key, names_by_key[key]) for key in keys]
        if self.unties:
            for name in self._tables:
                shared = self.base.plain(name)
                if shared and name not in self.base.recipes:
                    tensors.append(self._pending(shared.name, name, name))
        return tensors
