"""Among the placements, micro-batch sizes and amounts of recomputing that fit, find the one estimated fastest."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from loratune.model.spec import ModelSpec
from loratune.plan.devices import select_devices
from loratune.plan.footprints import FOOTPRINTS
from loratune.plan.guesses import ActivationGuesses
from loratune.plan.inputs import DataShape, ModelSize, Split
from loratune.plan.plan import MLP_SLICE_TOKENS, Plan
from loratune.plan.timing import Clock
from loratune.plan.trace import Tracer
from loratune.plan.work import Problem, Work
from loratune.system.hardware import Hardware
from loratune.system.sizes import format_size

# Token budgets for a micro-batch: four to each doubling, from 16,384 down to 256.
_LADDER = sorted({quarters * 2**power for quarters in (4, 5, 6, 7, 8) for power in range(6, 12)}, reverse=True)
# A larger micro-batch gains nothing, except under fsdp, which gathers every layer for each one.
_ENOUGH_ON_CPU = 2048
_ENOUGH_ON_CARD = 8192
_CLEARLY_FASTER = 0.85  # estimates are too rough to leave a simpler placement for less
_RECOMPUTING_STEPS = 16
_LARGE_PIECE_TOKENS = 4096  # a card converts the weights for each piece, so it gains from fewer


@dataclass(frozen=True)
class Candidate:
    work: Work
    plan: Plan
    seconds: float  # for a step


@dataclass
class Ranking:
    best: Candidate | None = None
    rejected: dict[str, str] = field(default_factory=dict)  # why, by strategy
    too_large: dict[str, Work] = field(default_factory=dict)  # the leanest work of each strategy that cannot fit


class Search:
    def __init__(self, spec: ModelSpec, data: DataShape, hardware: Hardware) -> None:
        devices = select_devices(spec.config, hardware)
        if spec.shortcuts.pads:
            data = data.padded()
        tracer = Tracer(spec, devices.support, data)
        network = tracer.network
        layer_names = [block.name for block in network.layer_blocks]
        self.problem = Problem(spec, ModelSize.of(network), data, devices, layer_names)
        self._guesses = ActivationGuesses(tracer, self.problem)
        self._recomputable = len(network.layers) if spec.shortcuts.recompute else 0
        self._splits: dict[tuple[int, int], Split] = {}

    def run(self) -> Ranking:
        """Rank on guessed activations, trace the winner's, and rank again, until the winner rests on a trace."""
        while True:
            ranking = self._rank()
            deciding = [ranking.best.work] if ranking.best else list(ranking.too_large.values())
            guessed = [work for work in deciding if not self._guesses.is_traced(work)]
            if not guessed:
                return ranking
            self._guesses.trace(guessed[0])

    def anything_fits(self) -> bool:
        for strategy in self.problem.devices.strategies:
            if not self._why_inexact(strategy) and self._fits(strategy, self._guesses.trace(self._leanest(strategy))):
                return True
        return False

    def _rank(self) -> Ranking:
        ranking = Ranking()
        for strategy in self.problem.devices.strategies:
            best = ranking.best
            inexact = self._why_inexact(strategy)
            if inexact:
                ranking.rejected[strategy] = inexact
                continue
            if best and self.problem.devices.on_cpu:  # the same cores do the work, however it is placed
                ranking.rejected[strategy] = f"no faster than {best.plan.strategy}"
                continue

            candidate = self._on_best_cards(strategy, _CLEARLY_FASTER * best.seconds if best else math.inf)
            if candidate:
                if best:
                    ranking.rejected[best.plan.strategy] = f"slower, at an estimated {best.seconds:.3g} s a step"
                ranking.best = candidate
                continue

            leanest = self._leanest(strategy)
            shortfall = self._shortfall(FOOTPRINTS[strategy](self.problem, leanest))
            if shortfall:
                ranking.too_large[strategy] = leanest
            ranking.rejected[strategy] = shortfall or "estimated to be slower, or not clearly faster"
        return ranking

    def _why_inexact(self, strategy: str) -> str | None:
        if strategy in ("fsdp", "device_map", "offload") and not self.problem.size.layers:
            return "this model has no list of decoder layers"
        if strategy == "fsdp" and self.problem.data.rollouts:
            return "sampling would gather every layer for each token, where device_map and offload gather none"
        if strategy == "offload" and not (self.problem.spec.shortcuts.replay or self._recomputable):
            return "this model's layers cannot be run again exactly"
        return None

    def _card_counts(self, strategy: str) -> range:
        """How many cards offload might take, the most first. The other placements settle that themselves."""
        devices = self.problem.devices
        can_deal_out = strategy == "offload" and self.problem.spec.shortcuts.replay and not devices.on_cpu
        most = min(len(devices.names), len(self.problem.size.layers)) if can_deal_out else 1
        return range(most, 0, -1)

    def _on_best_cards(self, strategy: str, to_beat: float) -> Candidate | None:
        """A card is left idle only where that is clearly faster and `devices` did not ask for it, or to fit."""
        best = None
        for cards in self._card_counts(strategy):
            if best and self.problem.spec.config.devices != "auto":
                break
            best = self._fastest(strategy, cards, _CLEARLY_FASTER * best.seconds if best else to_beat) or best
        return best

    def _fastest(self, strategy: str, cards: int, to_beat: float) -> Candidate | None:
        """The strategy's fastest work that fits, if it takes less than `to_beat` seconds."""
        clock = Clock(self.problem, strategy, cards=cards)
        best = None
        rung_above = math.inf
        for rung in (replace(work, cards=cards) for work in self._rungs(strategy)):
            # Down the ladder this time may fall at first, as a pipeline fills. Once it rises, it keeps rising.
            least = clock.least_seconds(rung)
            if least >= to_beat and least > rung_above:
                break
            rung_above = least
            if least >= to_beat:
                continue

            fitting = self._least_recomputing(strategy, rung)
            if not fitting and not best and not self._fits(strategy, self._leanest(strategy, cards)):
                return None
            for work in self._with_more_recomputed(strategy, fitting):
                if clock.least_seconds(work) < to_beat:
                    plan = FOOTPRINTS[strategy](self.problem, work)
                    seconds = clock.step_seconds(work, plan)
                    if seconds < to_beat and not self._shortfall(plan):
                        best = Candidate(work, plan, seconds)
                        to_beat = seconds
        return best

    def _rungs(self, strategy: str) -> Iterator[Work]:
        """Ever smaller micro-batches, and last the smallest with ever less of its layers on the device."""
        sizes = set()
        for budget in self._budgets(strategy):
            work = self._work(strategy, budget)
            if work.split.tokens not in sizes:
                sizes.add(work.split.tokens)
                yield work
        yield from self._lean_works(strategy)

    def _lean_works(self, strategy: str) -> list[Work]:
        """The smallest micro-batch with every layer recomputed: in pieces, with its inputs sent away, or both."""
        budget = self._budgets(strategy)[-1]
        tokens = max(budget, self.problem.data.longest)
        piece_sizes: list[int | None] = [None]
        if tokens > 2 * _LARGE_PIECE_TOKENS and not self.problem.devices.on_cpu:
            piece_sizes.append(_LARGE_PIECE_TOKENS)
        if tokens > MLP_SLICE_TOKENS:
            piece_sizes.append(MLP_SLICE_TOKENS)
        places_its_inputs = strategy == "offload" and self.problem.spec.shortcuts.replay
        can_spill = self._recomputable > 0 and not places_its_inputs

        works = []
        for piece_tokens in piece_sizes:
            work = replace(self._work(strategy, budget, piece_tokens), recomputed=self._recomputable)
            works += [work, replace(work, spills=True)] if can_spill else [work]
        return works

    def _budgets(self, strategy: str) -> list[int]:
        data = self.problem.data
        devices = self.problem.devices
        asked = self.problem.spec.config.micro_batch_tokens
        if asked != "auto":
            return [asked]

        if devices.on_cpu:
            largest = _ENOUGH_ON_CPU
        elif strategy == "fsdp":
            largest = _LADDER[0]
        else:
            largest = _ENOUGH_ON_CARD
        if strategy == "device_map":  # the cards overlap only with a micro-batch each
            largest = min(largest, math.ceil(data.step_tokens / len(devices.names)))
        budgets = [largest, *(budget for budget in _LADDER if budget < largest)]
        return [*(budget for budget in budgets if budget > data.longest), data.longest]

    def _work(self, strategy: str, budget: int, slice_tokens: int | None = None) -> Work:
        ranks = self.problem.devices.processes(strategy)
        key = (ranks, 1 if self.problem.spec.shortcuts.one_at_a_time else budget)
        if key not in self._splits:
            self._splits[key] = self.problem.data.split(*key)
        split = self._splits[key]
        return Work(split, slice_tokens, self._guesses.guess(split.tokens, slice_tokens))

    def _leanest(self, strategy: str, cards: int | None = None) -> Work:
        """The work that needs the least of a device. With no `cards`, offload takes as many as leave most spare."""
        work = self._lean_works(strategy)[-1]
        works = [replace(work, cards=count) for count in ([cards] if cards else self._card_counts(strategy))]
        if len(works) == 1:
            return works[0]
        return max(works, key=lambda own: FOOTPRINTS[strategy](self.problem, own).spare_bytes)

    def _least_recomputing(self, strategy: str, rung: Work) -> list[Work]:
        """The rung with as few recomputed layers as fit: once attending again, and once keeping attention's output."""
        if strategy == "offload":  # it keeps all layers' activations, or none
            counts = [rung.recomputed, self._recomputable]
        else:
            counts = list(range(rung.recomputed, self._recomputable + 1))
        can_keep = rung.activations.attention > 0 and strategy != "offload"

        found = []
        for keeps_attention in (False, True) if can_keep else (False,):
            works = [replace(rung, recomputed=count, keeps_attention=keeps_attention) for count in counts]
            fewest = bisect_left(works, True, key=lambda work: self._fits(strategy, work))
            found += works[fewest : fewest + 1]
        return found

    def _with_more_recomputed(self, strategy: str, works: list[Work]) -> Iterator[Work]:
        """Under device_map, recomputing more than must be makes room to load the cards evenly."""
        yield from works
        if strategy != "device_map":
            return
        step = max(1, self._recomputable // _RECOMPUTING_STEPS)
        for work in works:
            for count in range(work.recomputed + step, self._recomputable + 1, step):
                yield replace(work, recomputed=count)

    def _fits(self, strategy: str, work: Work) -> bool:
        return not self._shortfall(FOOTPRINTS[strategy](self.problem, work))

    def _shortfall(self, plan: Plan) -> str | None:
        devices = self.problem.devices
        if plan.spare_bytes < 0:
            needed = format_size(plan.device_bytes + plan.reserve_bytes)
            short = format_size(-plan.spare_bytes)
            return f"needs {needed} on a device that has {format_size(plan.budget_bytes)}: {short} short"
        if not devices.on_cpu and plan.host_bytes > devices.host_budget:
            return f"needs {format_size(plan.host_bytes)} of RAM, and has {format_size(devices.host_budget)}"
        return None
