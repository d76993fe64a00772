"""Which rows are still being decoded, and from which prompts. All of it is known on the host."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from loratune.kernels.attention.cached import Sharing
from loratune.system.pinning import to_device


def on_any_device(values: np.ndarray) -> Callable[[torch.device], Tensor]:
    """The values as a tensor, copied once for all the layers on a device."""
    return cache(lambda device: to_device(torch.from_numpy(values), device))


class Compaction:
    """Drops some of a tensor's rows. The last ones fill the holes, so that no others are copied."""

    def __init__(self, is_kept: np.ndarray) -> None:
        count = int(is_kept.sum())
        holes = np.flatnonzero(~is_kept[:count])
        fillers = count + np.flatnonzero(is_kept[count:])
        self.order = np.arange(count)  # the former place of each row that stays
        self.order[holes] = fillers
        self._moves = on_any_device(np.stack([holes, fillers])) if len(holes) else None

    def apply(self, tensor: Tensor) -> Tensor:
        """In place. Returns the rows that stay."""
        if self._moves:
            holes, fillers = self._moves(tensor.device)
            tensor.index_copy_(0, holes, tensor.index_select(0, fillers))
        return tensor[: len(self.order)]


class Rows:
    """A row is one sample of one prompt."""

    def __init__(self, prompt_of_row: np.ndarray, prompt_lengths: np.ndarray) -> None:
        self.prompt_of_row = prompt_of_row
        self.prompt_lengths = prompt_lengths  # the tokens of each that are cached
        self.longest_prompt = int(prompt_lengths.max())
        self._sharings: dict[tuple[int, torch.device], Sharing | None] = {}
        self._paddings: dict[tuple[int, torch.device], Tensor | None] = {}

    def without(self, is_dropped: np.ndarray) -> tuple["Rows", Compaction, Compaction]:
        """What stays, and how to get there for tensors by row and for tensors by prompt."""
        of_rows = Compaction(~is_dropped)
        former_prompts = self.prompt_of_row[of_rows.order]
        of_prompts = Compaction(np.isin(np.arange(len(self.prompt_lengths)), former_prompts))
        new_place = np.zeros_like(self.prompt_lengths)
        new_place[of_prompts.order] = np.arange(len(of_prompts.order))
        return Rows(new_place[former_prompts], self.prompt_lengths[of_prompts.order]), of_rows, of_prompts

    def sharing(self, key_heads: int, device: torch.device) -> Sharing | None:
        if (key_heads, device) not in self._sharings:
            self._sharings[key_heads, device] = self._make_sharing(key_heads, device)
        return self._sharings[key_heads, device]

    def padding(self, key_heads: int, device: torch.device) -> Tensor | None:
        if (key_heads, device) not in self._paddings:
            self._paddings[key_heads, device] = self._make_padding(key_heads, device)
        return self._paddings[key_heads, device]

    def _make_sharing(self, key_heads: int, device: torch.device) -> Sharing | None:
        prompts = len(self.prompt_lengths)
        if np.array_equal(self.prompt_of_row, np.arange(prompts)):
            return None
        taken = np.zeros(prompts, dtype=np.int64)
        seat_of_row = np.empty_like(self.prompt_of_row)
        for row, prompt in enumerate(self.prompt_of_row):
            seat_of_row[row] = taken[prompt]
            taken[prompt] += 1

        seats_each = taken.max()
        prompt_lanes = self.prompt_of_row[:, None] * key_heads + np.arange(key_heads)  # [rows, key heads]
        seats = (prompt_lanes * seats_each + seat_of_row[:, None]).flatten()
        sitters = np.zeros(prompts * key_heads * seats_each, dtype=np.int64)
        sitters[seats] = np.arange(len(seats))
        return Sharing(to_device(torch.from_numpy(sitters), device), to_device(torch.from_numpy(seats), device))

    def _make_padding(self, key_heads: int, device: torch.device) -> Tensor | None:
        first_real = self.longest_prompt - self.prompt_lengths
        if not first_real.any():
            return None
        is_padding = np.arange(self.longest_prompt) < first_real[:, None]  # [prompts, longest]
        bias = np.where(is_padding, -np.inf, 0).astype(np.float32).repeat(key_heads, 0)
        return to_device(torch.from_numpy(bias[:, None]), device)
