"""Which samples are decoded together: as many as there is memory for. Such a batch is a wave."""

from collections.abc import Sequence

import psutil
import torch

from loratune.generate.sample import Sample
from loratune.model.decoding.cache_size import row_bytes, token_cache_bytes
from loratune.placement.placed import PlacedModel
from loratune.system.sizes import MB

_CACHE_SHARE = 0.75  # of the room. The rest is for a layer's activations
_LEAST_ROOM = 32 * MB  # a plan's reserve covers this much
# Past these, more rows make a token no cheaper. Under offload they still do.
_MOST_ROWS_ON_A_CPU = 128
_MOST_ROWS_ON_A_CARD = 1024
_HARMLESS_PADDING = 1024  # tokens


def _free_on_card(card: str) -> int:
    unused_by_torch = torch.cuda.memory_reserved(card) - torch.cuda.memory_allocated(card)
    return torch.cuda.mem_get_info(card)[0] + unused_by_torch


def room_for_caches(model: PlacedModel) -> int:
    """What the plan's budget leaves while nothing trains, or what is free now if that is less."""
    plan = model.plan
    lasting = sum(plan.memory.get(use, 0) for use in ("weights", "adapters and optimizer", "buffers"))
    planned = plan.budget_bytes - plan.reserve_bytes - lasting
    if plan.cards_in_use:
        cards = [plan.devices[model.group.local_rank]] if plan.in_lockstep else plan.cards_in_use
        room = len(cards) * min(planned, *map(_free_on_card, cards))  # each keeps its own layers' share
    else:
        room = min(planned, psutil.virtual_memory().available // len(plan.devices))
    if plan.shards_weights:  # its ranks make every pass together
        room = -model.group.largest(-room)[0]
    return max(_LEAST_ROOM, int(_CACHE_SHARE * room))


def next_wave(model: PlacedModel, waiting: Sequence[Sample], room: int) -> int:
    """How many of these to take, and at least one. They are sorted longest prompt first."""
    spec = model.network.spec
    on_cpu = not model.plan.cards_in_use
    streams = model.plan.tiers is not None
    most_rows = _MOST_ROWS_ON_A_CPU if on_cpu else _MOST_ROWS_ON_A_CARD
    longest = len(waiting[0].prompt)  # every prompt is padded to it
    each_token = token_cache_bytes(spec, on_cpu)
    each_prompt = longest * each_token
    each_row = waiting[-1].limit * each_token + row_bytes(spec)  # the shortest prompt has the highest limit

    used = each_prompt + each_row
    for count in range(1, len(waiting)):
        prompt = waiting[count].prompt
        used += each_row if prompt is waiting[count - 1].prompt else each_row + each_prompt
        is_mostly_padding = longest - len(prompt) > max(_HARMLESS_PADDING, len(prompt))
        if used > room or (not streams and (count == most_rows or is_mostly_padding)):
            return count
    return len(waiting)
