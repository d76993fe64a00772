"""The footprints of the placements in which every device runs every layer: single, ddp and fsdp."""

import math
from dataclasses import replace

from loratune.plan.footprints.draft import draft, holes, memory, roomiest
from loratune.plan.footprints.spill import with_spilled_inputs
from loratune.plan.plan import Plan
from loratune.plan.work import Problem, Work


def _draft(strategy: str, problem: Problem, work: Work, used: dict[str, int], names: list[str], budget: int) -> Plan:
    plan = draft(strategy, problem, work, used, names, budget)
    plan = replace(plan, reserve_bytes=plan.reserve_bytes + holes(problem, work, work.recomputed))
    return with_spilled_inputs(problem, work, plan, work.recomputed * work.activations.hidden)


def _whole(problem: Problem, work: Work, buffers: int = 0) -> dict[str, int]:
    size = problem.size
    weights = size.layer_matrices + size.outer_matrices + size.small
    activations = work.peak_activations
    return memory(weights, size.trained(size.adapters), activations, buffers, problem.cache_bytes())


def single(problem: Problem, work: Work) -> Plan:
    name, budget = roomiest(problem)
    return _draft("single", problem, work, _whole(problem, work), [name], budget)


def ddp(problem: Problem, work: Work) -> Plan:
    # The gradients become views of DDP's bucket only at the end of the first step.
    used = _whole(problem, work, buffers=problem.size.adapters)
    return _draft("ddp", problem, work, used, problem.devices.names, min(problem.devices.budgets))


def fsdp(problem: Problem, work: Work) -> Plan:
    size = problem.size
    devices = problem.devices
    shards = math.ceil((size.layer_matrices + size.outer_matrices) / devices.ranks)
    activations = work.peak_activations

    # The outer blocks stay gathered. A layer is gathered into a buffer and copied out, while the next is gathered.
    reused = activations if devices.on_cpu else 0  # on a card, those buffers stay in their own stream's pool
    gathering = max(3 * size.largest_layer, size.outer_matrices + 2 * size.largest_layer - reused)
    used = memory(shards + size.small, size.trained(size.adapters), activations, size.outer_matrices + gathering)
    return _draft("fsdp", problem, work, used, devices.names, min(devices.budgets))
