"""A checkpoint's tensors under the model's own names, read one at a time."""

import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from loratune.errors import InputError, LoratuneError
from loratune.kernels.matrices.low_bit import GroupedMatrix
from loratune.kernels.matrices.matrix import DenseMatrix, Matrix
from loratune.system.terminal import log
from loratune.weights import prequantized
from loratune.weights.blocks import FrozenWeight, WeightBlock
from loratune.weights.layout import Layout
from loratune.weights.published import stacking
from loratune.weights.published.packed import Packed, as_floats
from loratune.weights.recipes import find_recipes, verbatim_recipes
from loratune.weights.shards import Stored, index_shards, raw_bytes

_CHUNK_ELEMENTS = 2**22
_LAYER_NUMBER = re.compile(r"\.\d+(?=\.)")


class Weights:
    """A checkpoint's files. Making one reads only their headers."""

    def __init__(self, paths: list[Path], layout: Layout, renamed: bool = True) -> None:
        """`layout` gives the model's names and shapes. Unless `renamed`, the files use those names."""
        self.paths = paths
        self.layout = layout
        self.stored = as_floats(index_shards(paths), prequantized.published_scheme(layout.config))
        keys = [key for key in self.stored if not prequantized.is_companion(key)]
        self.recipes = find_recipes(self.layout, keys) if renamed else verbatim_recipes(keys)

    @property
    def folder(self) -> Path:
        return self.paths[0].parent

    def _stored_as(self, name: str) -> str:
        """A tied tensor may be stored under just one of its names."""
        for candidate in (name, *self.layout.tied_names(name)):
            if candidate in self.recipes:
                return candidate
        return name

    def has(self, name: str) -> bool:
        return self._stored_as(name) in self.recipes

    def plain(self, name: str) -> Stored | None:
        """The stored tensor, if it needs no conversion."""
        recipe = self.recipes[self._stored_as(name)]
        return None if recipe.converter else self.stored[recipe.keys[0]]

    def _is_quantized(self, key: str) -> bool:
        return prequantized.is_quantized(self.stored, key)

    def check(self, names: list[str]) -> None:
        """Refuse a checkpoint that would leave any of these weights unset or set wrongly."""
        missing = [name for name in names if not self.has(name)]
        if missing:
            raise InputError(
                f"The checkpoint in {self.folder} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
                "Download it again, and check that config.json belongs to these weights."
            )
        self._mention_extra_layers()
        for name in names:
            stored_as = self._stored_as(name)
            if any(self._is_quantized(key) for key in self.recipes[stored_as].keys):
                continue  # bitsandbytes' codes have other shapes, so they are checked as they are read
            stored = self.plain(name)
            if stored is None:
                self._converted(stored_as, lambda key: torch.empty(self.stored[key].shape, device="meta"))
            else:
                self._check_shape(name, stored)
                self._check_ties(name, stored)

    def _mention_extra_layers(self) -> None:
        used = {key for recipe in self.recipes.values() for key in recipe.keys}
        kinds = {_LAYER_NUMBER.sub("", key) for key in used}
        extra = [key for key in self.stored if key not in used and _LAYER_NUMBER.sub("", key) in kinds]
        if extra:
            log.warning(
                f"{len(extra)} of the checkpoint's weights, such as {extra[0]}, are in layers that config.json does "
                "not describe, and are not used. Unless they are extra prediction layers, check config.json."
            )

    def _check_shape(self, name: str, stored: Stored) -> None:
        expected = self.layout.tensors[name]
        should_be_floats = expected.is_floating_point() and not stored.dtype.is_floating_point
        if stored.shape != tuple(expected.shape) or should_be_floats:
            raise InputError(
                f"{name} is {stored.dtype} of shape {stored.shape} in {self.folder}, and config.json describes floats "
                f"of shape {tuple(expected.shape)}. Check that config.json belongs to these weights."
            )

    def _check_ties(self, name: str, stored: Stored) -> None:
        if len(stored.shape) != 2:
            return
        for other_name in self.layout.tied_names(name):
            other = self.plain(other_name)
            if other and not torch.equal(other.rows(0, 8).float(), stored.rows(0, 8).float()):
                raise InputError(
                    f"{self.folder}/config.json ties {stored.name} to {other.name}, but they are stored with different "
                    "values. Set tie_word_embeddings to false in config.json."
                )

    def digest(self) -> str:
        """Tells checkpoints apart by a sample of their content, wherever they are kept."""
        matrices = []
        for name in self.layout.digested_names:
            stored = self.plain(name) if name in self.recipes else None
            if stored and self.layout.tensors[name].ndim == 2:
                matrices.append(stored.parts["codes"] if isinstance(stored, Packed) else stored)
        # A tensor with no offset costs a read of its whole file, so two of those must do.
        sampled = [stored for stored in matrices if stored.offset is not None] or matrices[:2]
        digest = hashlib.sha256()
        for stored in sampled:
            digest.update(raw_bytes(stored.rows(0, 2)))
        return digest.hexdigest()[:16]

    def _read_stored(self, key: str) -> Tensor:
        if not self._is_quantized(key):
            return self.stored[key].read()
        matrix = prequantized.read_quantized(self.stored, key)
        return matrix.tile(0, matrix.rows, torch.float32)

    def _converted(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        refusal = (
            f"The checkpoint in {self.folder} lacks parts of {name}, or has them in another shape. "
            "Download it again, and check that config.json belongs to these weights."
        )
        try:
            result = self.recipes[name].convert(name, read, self.layout)
        except (RuntimeError, KeyError, ValueError) as error:
            if isinstance(error, LoratuneError) or "allocate memory" in str(error):
                raise
            raise InputError(refusal) from error
        if result.shape != self.layout.tensors[name].shape:  # such as a stack with an expert missing
            raise InputError(refusal)
        return result

    def tensor(self, name: str) -> Tensor:
        """One whole tensor, in floats."""
        name = self._stored_as(name)
        recipe = self.recipes[name]
        if recipe.converter:
            return self._converted(name, self._read_stored)
        return self._read_stored(recipe.keys[0])

    def row_reader(self, frozen: FrozenWeight) -> Callable[[int, int], Tensor]:
        """Reads float rows of a frozen matrix, from the file where its layout allows."""
        stored = self.plain(frozen.name)
        if stored and self._is_quantized(stored.name):
            matrix = prequantized.read_quantized(self.stored, stored.name)
            return lambda start, stop: matrix.tile(start, min(stop, matrix.rows), torch.float32)
        if stored and stored.offset is not None and len(stored.shape) == 2 and not frozen.transposed:
            return stored.rows
        whole = self.tensor(frozen.name)
        if frozen.transposed:
            whole = whole.transpose(-1, -2)
        whole = whole.reshape(-1, frozen.format.columns)  # stacked experts become one run of rows
        return lambda start, stop: whole[start:stop]

    def row_chunks(self, frozen: FrozenWeight) -> Iterator[tuple[int, Tensor]]:
        """Each chunk's first row and values. New tokens' rows, past the checkpoint's, are zero."""
        read = self.row_reader(frozen)
        step = max(64, _CHUNK_ELEMENTS // frozen.format.columns // 64 * 64)
        for start in range(0, frozen.stored_rows, step):
            yield start, read(start, start + step)
        if frozen.stored_rows < frozen.format.rows:
            yield frozen.stored_rows, torch.zeros(frozen.format.rows - frozen.stored_rows, frozen.format.columns)

    def _read_directly(self, frozen: FrozenWeight, matrix: Matrix) -> bool:
        """Fills `matrix` if the file holds it in just that format, and says whether it did."""
        if isinstance(matrix, GroupedMatrix) and prequantized.published_scheme(self.layout.config):
            stacking.fill(matrix, frozen, self.recipes[self._stored_as(frozen.name)], self.layout, self.stored)
            return True
        stored = self.plain(frozen.name)
        if stored is None:
            return False
        if self._is_quantized(stored.name):
            found = prequantized.read_quantized(self.stored, stored.name)
            if type(found) is not type(matrix):
                return False
            for part in matrix.parts(matrix.rows, matrix.columns, frozen.format.dtype):
                getattr(matrix, part).copy_(getattr(found, part))
            return True
        same_layout = not frozen.transposed and frozen.stored_rows == matrix.rows
        if isinstance(matrix, DenseMatrix) and same_layout and stored.dtype == frozen.format.dtype:
            stored.read(matrix.weight)
            return True
        return False

    def read_block(self, block: WeightBlock, raw: Tensor | None = None, device: torch.device | None = None) -> Tensor:
        """A block's matrices as bytes on the host. Any quantizing is done on `device`, a chunk at a time."""
        if raw is None:
            raw = torch.empty(block.nbytes, dtype=torch.uint8)
        for frozen, matrix in block.views(raw):
            if self._read_directly(frozen, matrix):
                continue
            for start, rows in self.row_chunks(frozen):
                matrix.store(start, rows if isinstance(matrix, DenseMatrix) else rows.to(device))
        return raw

    def _small_tensor(self, name: str, module: nn.Module, empty: Tensor) -> Tensor:
        name = name.replace(".original.", ".")  # what an embedding's subclass holds, such as a norm
        if self.has(name):
            tensor = self.tensor(name).to(empty.dtype)
            if hasattr(module, "frozen") and tensor.shape != empty.shape:  # a head's bias, grown by new tokens
                return nn.functional.pad(tensor, (0, len(empty) - len(tensor)))
            return tensor
        if not empty.is_meta:  # a buffer that the model computes itself
            return empty
        if empty.numel() and not empty.requires_grad:
            self.check([name])  # which refuses it as missing
        return torch.zeros(empty.shape, dtype=empty.dtype)

    def load_small(self, block: WeightBlock, device: torch.device) -> None:
        """Put everything of a block but its matrices on `device`. Adapters start at zero."""
        block.materialize(self._small_tensor, device)
