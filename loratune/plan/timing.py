"""A step's time, by arithmetic: products, memory traffic, kernel launches, and the links that weights cross.

No clock is read, so the same inputs always give the same plan.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loratune.config.objectives import objective_entry
from loratune.model.spec import DTYPES
from loratune.plan.plan import Plan, Tiers
from loratune.plan.work import Problem, Work
from loratune.system.speeds import DISK_BYTES

if TYPE_CHECKING:
    import torch

# How often a pass reads or writes each value that enters or leaves a product: norms, RoPE, the gate and adapters.
_FORWARD_TRAFFIC = 2.5
_BACKWARD_TRAFFIC = 4
_QUANTIZING_TRAFFIC = 1.2  # more, for 8-bit products
_PIECE_TRAFFIC = 1  # more, in a layer that runs in pieces
_SHARED_BUS = 0.05  # of a copy's time, what computing beside it loses
_LOGIT_TRAFFIC = 4
_ATTENTION_EFFICIENCY = 0.7  # of a large product's rate
_ATTENTION_BACKWARD = 2.5  # in forwards
_LAUNCHES = 40  # in one pass over a layer
_EXPERT_LAUNCHES = 6  # for each expert, on a CPU
_GROUPED_LAUNCHES = 40  # for all of a layer's experts, on a card
_LAUNCH_SECONDS = 4e-6  # that a card loses between two kernels
_ISSUE_SECONDS = 20e-6  # that Python takes for each


@dataclass(frozen=True)
class PassTimes:
    """Seconds for one micro-batch on one device. All but `head` are for one layer."""

    forward: float
    backward: float
    again: float  # what recomputing adds to backward
    issue: float  # the host's time for one pass, which a card cannot outrun
    head: float  # the loss and its gradient

    def layers(self, count: int, recomputed: int) -> float:
        return count * (self.forward + self.backward) + recomputed * self.again


class Clock:
    """Estimates one strategy's steps. With `quantization`, as if the weights were in that 8-bit format.

    `cards` is how many offload takes.
    """

    def __init__(self, problem: Problem, strategy: str, quantization: str | None = None, cards: int = 1) -> None:
        self._problem = problem
        self._strategy = strategy
        self.speeds = problem.devices.speeds(strategy, cards)
        self._cards = cards
        self._layers = max(1, len(problem.size.layers))

        spec = problem.spec
        support = problem.devices.support
        self._dtype: torch.dtype = support.product_dtype(DTYPES[spec.dtype])
        self._float_flops = self.speeds.fp32_flops if self._dtype.itemsize == 4 else self.speeds.half_flops
        self._widens = self._dtype != DTYPES[spec.storage_dtype]

        stored_as = quantization or spec.quantization
        self._in_8_bits = (stored_as == "int8" and support.int8) or (stored_as == "fp8" and support.fp8)
        self._8_bit_rate = self.speeds.fp8_flops if stored_as == "fp8" else self.speeds.int8_ops
        self._converts = not self._in_8_bits and (stored_as != "none" or self._widens)
        # Links carry the stored bytes, so those of the plan are scaled to the quantization that is asked about.
        would_shrink = quantization and spec.quantization == "none"
        self._stored_share = 1 / DTYPES[spec.storage_dtype].itemsize if would_shrink else 1
        self._layer_bytes = self._stored_share * (problem.size.layer_matrices or problem.size.rest.matrices)
        self._layer_bytes /= self._layers

    def _products(self, tokens: float) -> float:
        """One pass over a layer's frozen matrices."""
        shape = self._problem.size.layer_shape
        in_floats = shape.active_parameters
        if self._in_8_bits:  # on a card, experts' weights are widened
            in_floats = 0 if self._problem.devices.on_cpu else shape.active_expert_parameters
        computing = 2 * tokens * in_floats / self._float_flops
        if self._in_8_bits:
            computing += 2 * tokens * (shape.active_parameters - in_floats) / self._8_bit_rate

        operand_bytes = shape.parameters * (1 if self._in_8_bits else self._dtype.itemsize)
        reading = operand_bytes / self.speeds.memory_bytes
        converting = (self._layer_bytes + operand_bytes) / self.speeds.memory_bytes if self._converts else 0
        # A product reads its weights while it computes: the longer counts, with a soft corner between them.
        return math.hypot(computing, reading) + converting

    def _attention(self, tokens: float) -> float:
        """One layer's, forward."""
        shape = self._problem.size.layer_shape
        context = self._problem.data.mean_context
        if shape.window:
            context -= shape.windowed_share * max(0, context - shape.window)
        return 4 * tokens * context * shape.attention_width / (_ATTENTION_EFFICIENCY * self._float_flops)

    def _head(self, tokens: float) -> float:
        vocabulary = self._problem.spec.vocab_size
        parameters = vocabulary * self._problem.size.hidden_width
        targets = tokens * self._problem.data.mean_target_share
        values = _LOGIT_TRAFFIC * targets * vocabulary + parameters * (3 if self._widens else 1)
        visit = 4 * targets * parameters / self._float_flops + values * self._dtype.itemsize / self.speeds.memory_bytes
        return 2 * visit if self._problem.size.trains_head else visit

    def passes(self, work: Work) -> PassTimes:
        size = self._problem.size
        shape = size.layer_shape
        tokens = work.split.mean_tokens
        products = work.pieces * self._products(tokens / work.pieces)  # each piece reads and converts the weights
        attention = self._attention(tokens)
        active_adapters = size.adapters - size.whole_modules - size.expert_adapters * (1 - shape.expert_share)
        adapters = 2 * tokens * (active_adapters / 4 / self._layers) / self._float_flops  # 4 bytes a parameter
        one_sweep = tokens * shape.widths * self._dtype.itemsize / self.speeds.memory_bytes
        quantizing = _QUANTIZING_TRAFFIC * one_sweep if self._in_8_bits else 0

        for_experts = _EXPERT_LAUNCHES * shape.experts
        if not self._problem.devices.on_cpu:
            for_experts = min(for_experts, _GROUPED_LAUNCHES)
        launches = work.pieces * (_LAUNCHES + for_experts)
        issue = launches * _ISSUE_SECONDS
        # A CPU issues and computes in turn, and a card does both at once.
        gaps = issue if self._problem.devices.on_cpu else launches * _LAUNCH_SECONDS
        either_way = products + quantizing + gaps
        forward = either_way + attention + adapters + _FORWARD_TRAFFIC * one_sweep
        backward = either_way + _ATTENTION_BACKWARD * attention + 2 * adapters + _BACKWARD_TRAFFIC * one_sweep

        last_product = products * shape.last_parameters / max(1, shape.active_parameters)
        again = forward - last_product - (attention if work.keeps_attention else 0)
        shortcuts = self._problem.spec.shortcuts
        if work.slice_tokens and shortcuts.pieces and shortcuts.packing:  # each is gathered, and begun twice
            forward += _PIECE_TRAFFIC * one_sweep
            again += 2 * _PIECE_TRAFFIC * one_sweep
        elif work.slice_tokens:  # only the MLP is in pieces, and each is itself recomputed
            again += 2 * last_product
        return PassTimes(max(forward, issue), max(backward, issue), max(again, issue), issue, self._head(tokens))

    def gather_seconds(self) -> float:
        """For fsdp to bring each layer to every rank, once."""
        return self._all_gather(self._layers * self._layer_bytes)

    def fetch_seconds(self, tiers: Tiers) -> float:
        """For offload to bring each layer to its device, once. The disk and each card's bus work side by side."""
        homes = Counter(tiers.layer_homes)
        from_disk = homes["disk"] * self._layer_bytes / DISK_BYTES
        over_bus = (homes["disk"] + homes["host"]) * self._layer_bytes / self.speeds.bus_bytes
        return max(from_disk, over_bus / self._cards)

    def _all_gather(self, size: float) -> float:
        ranks = self._problem.devices.processes(self._strategy)
        return size * (ranks - 1) / ranks / self.speeds.peer_bytes

    def _update(self) -> float:
        """Summing the gradients over ranks, and the optimizer's passes over its state."""
        adapters = self._problem.size.adapters
        return 2 * self._all_gather(adapters) + 12 * adapters / self.speeds.memory_bytes

    def _resident(self, work: Work) -> float:
        times = self.passes(work)
        return work.split.mean_count * (times.layers(self._layers, work.recomputed) + times.head)

    def _sharded(self, work: Work) -> float:
        """Each micro-batch gathers every layer in forward and in backward, while the layer before computes."""
        times = self.passes(work)
        gather = self.gather_seconds() / self._layers
        copy_out = 2 * self._layer_bytes / self.speeds.memory_bytes
        forward = self._layers * max(gather, times.forward + copy_out)
        backward = (self._layers - work.recomputed) * max(gather, times.backward + copy_out)
        backward += work.recomputed * max(gather, times.backward + times.again + copy_out)
        outer = self._all_gather(self._problem.size.outer_matrices)
        return work.split.mean_count * (outer + forward + times.head + backward)

    def _pipelined(self, work: Work, stages: list[float]) -> float:
        """`stages` has each card's seconds for a micro-batch. One goes through all, and the slowest paces the rest."""
        times = self.passes(work)
        count = work.split.mean_count
        hidden_bytes = work.split.mean_tokens * self._problem.size.hidden_width * self._dtype.itemsize
        hand_overs = 2 * len(stages) * hidden_bytes / self.speeds.bus_bytes
        if not self._problem.spec.shortcuts.replay:  # micro-batches go through one at a time
            return count * (sum(stages) + times.head + hand_overs)
        on_cards = sum(stages) + (count - 1) * max(stages) + count * (times.head + hand_overs)
        on_host = count * (2 * self._layers + work.recomputed) * times.issue  # one process feeds them all
        return max(on_cards, on_host)

    def _stages(self, work: Work, plan: Plan) -> list[float]:
        times = self.passes(work)
        homes = [plan.device_map[name] for name in self._problem.layer_names]
        recomputed = Counter(homes[: work.recomputed])
        return [times.layers(count, recomputed[home]) for home, count in Counter(homes).items()]

    def _spilling(self, work: Work, plan: Plan) -> float:
        """What it adds to a step to send saved inputs off the device and fetch them, beside the layers' computing."""
        if not plan.spilled_inputs:
            return 0
        times = self.passes(work)
        hidden = work.activations.hidden * work.split.mean_tokens / work.split.tokens
        shares = {tier: size / sum(plan.spilled_inputs.values()) for tier, size in plan.spilled_inputs.items()}
        rates = {"host": self.speeds.bus_bytes, "disk": DISK_BYTES / len(plan.devices)}
        seconds = 0.0
        for tier, rate in rates.items():
            copy = hidden / rate
            waits = max(0, copy - times.forward) + max(0, copy - times.backward - times.again)
            seconds += shares[tier] * (waits + 2 * _SHARED_BUS * copy)
        return work.split.mean_count * work.recomputed * seconds

    def _hidden_bytes(self, work: Work) -> float:
        """Of the mean micro-batch."""
        return work.split.mean_tokens * self._problem.size.hidden_width * self._dtype.itemsize

    def _wavefront(self, work: Work, task: float, issue: float) -> float:
        """One pass of offload's over all layers and micro-batches, each of which takes a card `task` seconds."""
        count = work.split.mean_count
        if self._cards == 1:
            return self._layers * count * task
        # Cards with no link of their own copy through the host, which is two trips.
        hand_over = self._hidden_bytes(work) / max(self.speeds.peer_bytes, self.speeds.bus_bytes / 2)
        # A layer starts when its card is free, its first micro-batch has come, and the one process has got to it.
        between_layers = max(count * max(task, hand_over) / self._cards, task + hand_over, count * issue)
        return (self._layers - 1) * between_layers + count * task

    def _offload_passes(self, work: Work, recomputed: int) -> tuple[float, float]:
        """Computing alone, forward and backward."""
        times = self.passes(work)
        share = recomputed / self._layers
        forward = self._wavefront(work, times.forward, times.issue)
        return forward, self._wavefront(work, times.backward + share * times.again, (1 + share) * times.issue)

    def _offload_heads(self, work: Work) -> float:
        return work.split.mean_count * self.passes(work).head

    def _offloaded(self, work: Work, plan: Plan, tiers: Tiers) -> float:
        """In each pass the cards, their buses and the disk work side by side, and the slowest sets the time."""
        count = work.split.mean_count
        homes = Counter(tiers.layer_homes)
        fetches = 1 if self._problem.spec.shortcuts.replay else count
        layers_from_disk = fetches * homes["disk"] * self._layer_bytes
        layers_over_bus = layers_from_disk + fetches * homes["host"] * self._layer_bytes

        # Saved inputs leave in forward and return in backward. A running state with no room goes both ways in both.
        step_hidden = count * self._hidden_bytes(work)
        on_disk = self._cards * tiers.input_bytes["disk"]
        saved = self._cards * tiers.input_bytes["host"] + on_disk
        running = self._layers * max(0, step_hidden - tiers.input_bytes["device"]) if saved and count > 1 else 0
        handed_over = self._layers * step_hidden if self._cards > 1 else 0
        inbound = layers_over_bus + running + handed_over

        bus = self._cards * self.speeds.bus_bytes
        disk = (layers_from_disk + on_disk) / DISK_BYTES
        computing_forward, computing_backward = self._offload_passes(work, plan.recomputed_layers)
        forward = max(computing_forward, inbound / bus, (saved + handed_over) / bus, disk)
        backward = max(computing_backward, (inbound + saved) / bus, disk)
        beside = _SHARED_BUS * 2 * (inbound + saved) / bus

        head_reads = count * work.pieces * self._problem.size.tables / 2 / DISK_BYTES if tiers.tables_on_disk else 0
        return forward + self._offload_heads(work) + head_reads + backward + beside

    def _unhindered(self, work: Work) -> float:
        """With the cards evenly loaded, and nothing fetched."""
        if self._strategy == "fsdp":
            return self._sharded(work)
        if self._strategy == "device_map" and not self._problem.devices.on_cpu:
            cards = len(self._problem.devices.names)
            even_share = self.passes(work).layers(self._layers, work.recomputed) / cards
            return self._pipelined(work, [even_share] * cards)
        if self._strategy == "offload":
            return sum(self._offload_passes(work, work.recomputed)) + self._offload_heads(work)
        return self._resident(work)

    def _whole_step(self, work: Work, forward_backward: float) -> float:
        """With the update, and any forward passes that the objective takes first, as for a reference."""
        times = self.passes(work)
        forward = self._layers * times.forward + times.head / 2
        forward_share = forward / (times.layers(self._layers, work.recomputed) + times.head)
        config = self._problem.spec.config
        scoring_passes = objective_entry(config.objective).scoring_passes
        if self._problem.data.rollouts and config.beta:
            scoring_passes += 1
        return forward_backward * (1 + scoring_passes * forward_share) + self._update()

    def _sampling(self, plan: Plan) -> float:
        """For a rank to sample its share of a step's replies to their full length, as many at once as fit."""
        problem = self._problem
        rollouts = problem.data.rollouts
        if rollouts is None:
            return 0
        groups = math.ceil(problem.spec.config.batch_size / plan.processes)
        room = max(0, plan.spare_bytes) + plan.memory["activations"] + problem.cache_bytes()
        rounds = math.ceil(groups / (room // problem.cache_bytes()))
        rows = groups * rollouts.group_size / rounds

        issue = _LAUNCHES * _ISSUE_SECONDS
        cache = groups / rounds * problem.cache_bytes(1) / 2 / self.speeds.memory_bytes  # half full, on average
        computing = self._products(rows) + cache
        layer = computing + issue if problem.devices.on_cpu else max(computing, issue)
        head = 2 * rows * problem.spec.vocab_size * problem.size.hidden_width / self._float_flops
        fetching = self.fetch_seconds(plan.tiers) if plan.tiers else 0
        return rounds * rollouts.new_tokens * max(self._layers * layer + head, fetching)

    def least_seconds(self, work: Work) -> float:
        """What no plan for this work can beat."""
        return self._whole_step(work, self._unhindered(work))

    def step_seconds(self, work: Work, plan: Plan) -> float:
        """For this work under this plan."""
        if plan.tiers:
            forward_backward = self._offloaded(work, plan, plan.tiers)
        elif plan.device_map:
            forward_backward = self._pipelined(work, self._stages(work, plan))
        else:
            forward_backward = self._unhindered(work)
        return self._whole_step(work, forward_backward + self._spilling(work, plan)) + self._sampling(plan)
