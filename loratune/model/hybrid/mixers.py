"""Packing for hybrids: a module that mixes tokens by a convolution or a recurrence sees the sequences apart.

Such a mixer runs its own forward on groups of sequences of about one length, padded on the right. Its projections in
and out still run once, on the packed rows. The self-check tries this on each architecture, as a part of packing.
In generation a mixer keeps its state in transformers' cache: it sees each prompt alone, and then a token of every row.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from loratune.data.steps import padded_groups
from loratune.model.batch import Batch, running_batch
from loratune.model.decoding.cache import Cache, running_cache
from loratune.model.modules import FrozenLinear
from loratune.model.pieces.piece import running_piece
from loratune.model.recompute import LayerCall, hidden_of
from loratune.system.pinning import to_device

_OUTPUT_PROJECTIONS = ("out_proj", "o_proj")
_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")

Division = Callable[[Batch], Iterable[list[int]]]  # of its sequences into groups, each with its longest first
Result = Tensor | tuple[Any, ...]  # a mixer's output, alone or first


class Grouping(NamedTuple):
    """The way from a batch's rows to padded groups of its sequences, and back."""

    groups: list[Tensor]  # each is [sequences, longest]: for each place in the group, its row
    places: Tensor  # [rows]: for each row, its place in the groups laid end to end


def _of_about_one_length(batch: Batch) -> Iterable[list[int]]:
    unlimited = len(batch.lengths) * max(batch.lengths)
    return padded_groups(range(len(batch.lengths)), batch.lengths, unlimited)


def _each_alone(batch: Batch) -> Iterable[list[int]]:
    return ([index] for index in range(len(batch.lengths)))


def _make_grouping(batch: Batch, device: torch.device, divide: Division) -> Grouping:
    rows_of_each = batch.rows_of_sequences()
    groups = []
    for members in divide(batch):
        longest = batch.lengths[members[0]]
        # As in a padded batch, a sequence is padded with its own start.
        groups.append(np.stack([np.resize(rows_of_each[index], longest) for index in members]))

    # A row's first place is never padding. A shared prefix has the same values in each sequence, so any will do.
    _, places = np.unique(np.concatenate(groups, axis=None), return_index=True)
    on_device = [to_device(torch.from_numpy(group), device) for group in groups]
    return Grouping(on_device, to_device(torch.from_numpy(places), device))


def _grouping(batch: Batch, device: torch.device, divide: Division) -> Grouping:
    """Made once for all the layers on a device."""
    if device not in batch.groupings:
        batch.groupings[device] = _make_grouping(batch, device, divide)
    return Grouping(*batch.groupings[device])


def _gathered(packed: Tensor, group: Tensor) -> Tensor:
    """From [1, rows, width] to [sequences, longest, width]."""
    return packed.index_select(1, group.flatten()).view(*group.shape, -1)


def _output(result: Result) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _in_place_of(result: Result, output: Tensor) -> Result:
    return output if isinstance(result, Tensor) else (output, *[None] * (len(result) - 1))


@dataclass
class _Visit:
    """One packed batch's way through a mixer."""

    packed: Tensor  # the mixer's input: [1, rows, width]
    group: Tensor  # the one that is running
    group_input: Tensor | None = None  # [sequences, longest, width]
    projected: dict[Callable[..., Tensor], Tensor] = field(default_factory=dict)  # of `packed`, by projection
    postponed: Callable[..., Tensor] | None = None  # the output projection, once the mixer has asked for it


class Mixer:
    """Stands in for the forward of one module instance, and of its linear layers."""

    def __init__(self, module: nn.Module) -> None:
        self._forward = module.forward
        self._visit: _Visit | None = None
        self._arguments = list(inspect.signature(module.forward).parameters)
        module.forward = self
        for name, child in module.named_children():
            if isinstance(child, FrozenLinear):
                stand_in = self._project_out if name in _OUTPUT_PROJECTIONS else self._project_in
                child.forward = partial(stand_in, child.forward)  # type: ignore[method-assign]

    def _project_in(self, projection: Callable[..., Tensor], x: Tensor) -> Tensor:
        visit = self._visit
        if visit is None or x is not visit.group_input:
            return projection(x)
        if projection not in visit.projected:
            visit.projected[projection] = projection(visit.packed)
        return _gathered(visit.projected[projection], visit.group)

    def _project_out(self, projection: Callable[..., Tensor], x: Tensor) -> Tensor:
        if self._visit is None:
            return projection(x)
        self._visit.postponed = projection
        return x

    def _apart(self, calls: list[LayerCall], packed: Tensor, grouping: Grouping) -> Result:
        """`calls` has one for each group."""
        visit = self._visit = _Visit(packed, grouping.groups[0])
        outputs = []
        for call, group in zip(calls, grouping.groups, strict=True):
            visit.group = group
            visit.group_input = _gathered(packed, group)
            result = call.forward(visit.group_input, *call.args, **call.kwargs)
            outputs.append(_output(result).flatten(0, 1))

        output = torch.cat(outputs).index_select(0, grouping.places)[None]  # [1, rows, width]
        if visit.postponed:
            output = visit.postponed(output)
        return _in_place_of(result, output)

    def _keeping_state(self, call: LayerCall, states: object) -> LayerCall:
        """The same call, with one of transformers' caches."""
        name = next(name for name in self._arguments if name in _CACHE_ARGUMENTS)
        by_name = dict(zip(self._arguments[1:], call.args, strict=False)) | call.kwargs
        return LayerCall(call.forward, (), by_name | {name: states})

    def _read_prompts(self, call: LayerCall, packed: Tensor, batch: Batch, cache: Cache) -> Result:
        prompts = range(cache.first_prompt(batch), cache.first_prompt(batch) + len(batch.lengths))
        calls = [self._keeping_state(call, cache.mixer_states.of_prompt(prompt)) for prompt in prompts]
        return self._apart(calls, packed, _grouping(batch, packed.device, _each_alone))

    def _decode(self, call: LayerCall, packed: Tensor, cache: Cache) -> Result:
        """`packed` is [1, rows, width], with a token of each row."""
        call = self._keeping_state(call, cache.mixer_states.of_rows(cache.rows))
        result = call.forward(packed.transpose(0, 1), **call.kwargs)
        return _in_place_of(result, _output(result).transpose(0, 1))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running_piece():
            raise NotImplementedError("a convolution or a recurrence needs whole sequences")
        batch = running_batch()
        cache = running_cache()
        if cache is None and (batch is None or len(batch.lengths) == 1):
            return self._forward(*args, **kwargs)
        packed = hidden_of(args, kwargs)
        call = LayerCall.of(self._forward, args, kwargs)
        if batch is None:
            assert cache is not None
            return self._decode(call, packed, cache)
        try:
            if cache:
                return self._read_prompts(call, packed, batch, cache)
            grouping = _grouping(batch, packed.device, _of_about_one_length)
            return self._apart([call] * len(grouping.groups), packed, grouping)
        finally:
            self._visit = None


def _holds(module: nn.Module, kind: type[nn.Module]) -> bool:
    return any(isinstance(own, kind) for own in module.modules())


def _mixers_in(module: nn.Module) -> list[nn.Module]:
    """The smallest modules below this one that hold both a convolution over tokens and a linear layer.

    Mamba and the gated delta rule have a short convolution before their recurrence, so this finds them too.
    """
    found = []
    for child in module.children():
        if _holds(child, nn.Conv1d) and _holds(child, FrozenLinear):
            found += _mixers_in(child) or [child]
    return found


def keep_sequences_apart(layers: Iterable[nn.Module]) -> list[Mixer]:
    """Make every mixer in these decoder layers see a packed batch's sequences apart."""
    modules = dict.fromkeys(module for layer in layers for module in _mixers_in(layer))  # layers may share one
    return [Mixer(module) for module in modules]
