"""The device_map placement's footprint: which card holds which layers."""

from bisect import bisect_left
from dataclasses import replace

from loratune.plan.footprints.draft import draft, holes, memory
from loratune.plan.footprints.spill import with_spilled_inputs
from loratune.plan.plan import Plan
from loratune.plan.timing import Clock
from loratune.plan.work import Problem, Work

_HALVINGS = 12  # of the range in which the slowest card's time lies


class _Ranges:
    """Shares out the layers so that the slowest card, which sets the pace, is as quick as memory allows."""

    def __init__(self, problem: Problem, work: Work) -> None:
        self._problem = problem
        self._work = work
        self._cards = len(problem.devices.names)
        self._layers = len(problem.size.layers)
        self._times = Clock(problem, "device_map").passes(work)
        self._earliest_starts: dict[tuple[int, int], int] = {}

    def _in_flight(self, card: int) -> int:
        """Micro-batches whose activations wait on a card: each goes on to the last card, and comes back."""
        if not self._problem.spec.shortcuts.replay:
            return 1
        cards_after = self._cards - 1 - card
        return min(self._work.split.count, 2 * cards_after + 1)

    def _recomputed(self, layers: range) -> int:
        return min(len(layers), max(0, self._work.recomputed - layers.start))

    def _activations(self, card: int, layers: range) -> int:
        whole = self._work.activations
        own = replace(
            whole,
            kept=whole.kept[layers.start : layers.stop],
            work=whole.work[layers.start : layers.stop],
            tail=whole.tail + whole.hidden if card == 0 else 0,  # the head's input comes back to the first card
        )
        recomputed = self._recomputed(layers)
        options = self._work.keeps_attention, self._work.spills
        running = own.peak(recomputed, *options)
        waiting = own.entry + sum(own.held(layer, recomputed, *options) for layer in range(len(layers)))
        handed_over = whole.hidden  # a gradient arrives before the card's forward starts
        return running + (self._in_flight(card) - 1) * waiting + handed_over

    def saved_inputs(self, card: int, layers: range) -> int:
        """The most bytes of recomputed layers' inputs that wait for backward at once."""
        return self._in_flight(card) * self._recomputed(layers) * self._work.activations.hidden

    def memory(self, card: int, layers: range) -> dict[str, int]:
        size = self._problem.size
        blocks = size.layers[layers.start : layers.stop]
        tables = 0
        if card == 0:
            blocks.append(size.rest)
            tables = size.tables
        weights = tables + sum(block.matrices + block.small for block in blocks)
        trained = size.trained(sum(block.adapters for block in blocks))
        cache = self._problem.cache_bytes(len(layers))
        return memory(weights, trained, self._activations(card, layers), cache=cache)

    def reserve(self, card: int, layers: range) -> int:
        devices = self._problem.devices
        recomputed_at_once = self._in_flight(card) * self._recomputed(layers)
        return devices.reserve(devices.budgets[card], 1) + holes(self._problem, self._work, recomputed_at_once)

    def spare(self, card: int, layers: range) -> int:
        budget = self._problem.devices.budgets[card]
        return budget - self.reserve(card, layers) - sum(self.memory(card, layers).values())

    def _seconds(self, layers: range) -> float:
        return self._times.layers(len(layers), self._recomputed(layers))

    def _earliest_start(self, card: int, stop: int) -> int:
        """Of the longest range before `stop` that the card has room for."""
        if (card, stop) not in self._earliest_starts:
            start = bisect_left(range(stop), True, key=lambda start: self.spare(card, range(start, stop)) >= 0)
            self._earliest_starts[card, stop] = start
        return self._earliest_starts[card, stop]

    def _within(self, seconds: float) -> list[range]:
        """From the last card back, each takes what its memory and `seconds` allow. The first takes what is left."""
        ranges = []
        stop = self._layers
        for card in reversed(range(1, self._cards)):
            in_time = bisect_left(range(stop), True, key=lambda start: self._seconds(range(start, stop)) <= seconds)
            one_for_each_before = min(card, stop)
            start = max(in_time, self._earliest_start(card, stop), one_for_each_before)
            ranges.append(range(start, stop))
            stop = start
        return [range(stop), *reversed(ranges)]

    def balanced(self) -> list[range]:
        """Each card's layers. If they cannot all fit, it is the first card that is short."""
        too_little = 0.0
        enough = self._seconds(range(self._layers))
        for _ in range(_HALVINGS):
            middle = (too_little + enough) / 2
            first = self._within(middle)[0]
            if self._seconds(first) <= middle and self.spare(0, first) >= 0:
                enough = middle
            else:
                too_little = middle
        return self._within(enough)


def footprint(problem: Problem, work: Work) -> Plan:
    devices = problem.devices
    sharing = _Ranges(problem, work)
    ranges = sharing.balanced()

    homes = {"embedding, norm and head": devices.names[0]}
    for name, layers in zip(devices.names, ranges, strict=True):
        homes |= {problem.layer_names[layer]: name for layer in layers}

    in_use = [card for card, layers in enumerate(ranges) if layers or card == 0]
    fullest = min(in_use, key=lambda card: sharing.spare(card, ranges[card]))
    used = sharing.memory(fullest, ranges[fullest])
    plan = draft("device_map", problem, work, used, devices.names, devices.budgets[fullest])
    plan = replace(plan, device_map=homes, reserve_bytes=sharing.reserve(fullest, ranges[fullest]))
    inputs = max(sharing.saved_inputs(card, ranges[card]) for card in in_use)
    return with_spilled_inputs(problem, work, plan, inputs)
