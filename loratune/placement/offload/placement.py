"""Put each layer in its tier, and run steps over them."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loratune.caches import cache_dir
from loratune.errors import InputError
from loratune.files import free_disk_bytes
from loratune.model.batch import Batch, recomputed
from loratune.model.network import Network
from loratune.model.weights import Weights
from loratune.placement.group import Group
from loratune.placement.offload.cache import LayerCache
from loratune.placement.offload.lane import lane_for
from loratune.placement.offload.schedule import LayerMajorStep
from loratune.placement.offload.stash import Stash
from loratune.placement.offload.streamer import Source, Streamer
from loratune.placement.offload.tables import StreamedTable
from loratune.placement.protocol import Placement, backward, each_with_progress, load_resident, total
from loratune.plan import Plan
from loratune.sizes import format_size


class Offload(Placement):
    def __init__(self, plan: Plan, group: Group) -> None:
        assert plan.tiers is not None
        self._tiers, self._lane = plan.tiers, lane_for(torch.device(plan.devices[0]))
        self.streamer = Streamer([], {}, self._lane)

    def _check_disk(self, model: Network, weights: Weights, cache: LayerCache | None) -> None:
        if self._folder.resolve().is_relative_to(weights.paths[0].parent.resolve()):
            raise InputError(
                f"offload_dir ({self._folder}) is in the model's folder, which is never written to. Move it."
            )
        needed = self._tiers.input_bytes["disk"] + (sum(map(cache.missing_bytes, model.layer_units)) if cache else 0)
        if needed > (free := free_disk_bytes(self._folder)):
            raise InputError(
                f"Offloading needs {format_size(needed)} in {self._folder}, which has {format_size(free)} free. "
                "Free some space, or set `offload_dir` to a larger disk."
            )

    def load(self, model: Network, weights: Weights) -> None:
        config, device = model.blueprint.config, self._lane.device
        self._model, self._folder = model, Path(config.offload_dir or cache_dir("offload"))
        cache = LayerCache(self._folder, weights, device) if model.blueprint.quantizes_on_load else None
        self._check_disk(model, weights, cache)

        load_resident(model.rest, weights, device)
        for unit in model.table_units:
            if self._tiers.tables_on_disk:
                (slot,) = unit.slots
                slot.bound = StreamedTable(
                    slot.format.rows, slot.format.columns, slot, weights.row_reader(slot), device
                )
            else:
                load_resident(unit, weights, device)

        sources: dict[int, Source] = {}
        units = each_with_progress(model.layer_units, "Preparing quantized layers" if cache else "Loading weights")
        for index, (unit, home) in enumerate(zip(units, self._tiers.layer_homes, strict=True)):
            weights.load_small(unit, device)
            sources[index] = partial(weights.read_unit, unit)
            if home == "disk" and not cache:
                continue
            raw = self._lane.host_empty(unit.nbytes) if home == "host" else torch.empty(unit.nbytes, dtype=torch.uint8)
            reader = cache.fill(unit, raw) if cache else weights.read_unit(unit, raw)
            sources[index] = reader if home == "disk" else raw
            if home == "device":
                del sources[index]
                unit.bind(raw.to(device))
            del raw, reader
        self.streamer = Streamer(model.layer_units, sources, self._lane)
        model.around_layer = self._fetched

    def _fetched(self, index: int, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A layer inside the model's own forward, for generation and for models that cannot be replayed."""
        directions = iter([1])

        def fetch_and_run(*args: Any) -> Any:
            self.streamer.switch_to(index, next(directions, -1))
            return forward(*args, **kwargs)

        result = recomputed(fetch_and_run, *args)
        # Backward may use the layer's matrices before it needs anything recomputed.
        for output in result if isinstance(result, tuple) else (result,):
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda _: self.streamer.switch_to(index, -1))
        return result

    def _layer_major(self, batches: Sequence[Batch]) -> Tensor:
        with closing(Stash(self._lane, self._tiers.input_bytes, self._folder)) as stash:
            return LayerMajorStep(self._model, batches, self.streamer, stash).run()

    def forward_backward(self, batches: Sequence[Batch]) -> Tensor:
        if self._model.shortcuts.replay:
            return self._layer_major(batches)
        return total(backward(self._model(batch)) for batch in batches)

    @torch.no_grad()
    def forward(self, batches: Sequence[Batch]) -> Tensor:
        return self.forward_backward(batches)

    def close(self) -> None:
        self.streamer.close()
