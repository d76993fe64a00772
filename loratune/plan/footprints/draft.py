"""From one device's bytes to a plan that holds them, for the search to judge."""

import math

from loratune.plan.plan import IN_LOCKSTEP, Plan
from loratune.plan.work import Problem, Work
from loratune.system.sizes import GB

PROCESS_BYTES = 2 * GB  # Python, torch and the CUDA libraries, on the host
_MARGIN = 1.02  # for the few small tensors that a trace of one micro-batch does not see
_HOLES_SHARE = 0.35


def memory(weights: int, trained: int, activations: int, buffers: int = 0, cache: int = 0) -> dict[str, int]:
    """A device's bytes by use, under the names that the plan shows."""
    used = {
        "weights": weights,
        "adapters and optimizer": trained,
        "activations": math.ceil(activations * _MARGIN),
        "buffers": buffers,
    }
    if cache:
        used["keys and values"] = cache
    return used


def holes(problem: Problem, work: Work, recomputed: int) -> int:
    """The bytes that a card's allocator loses while this many recomputed layers wait for backward.

    What they hold is cut from the larger blocks that their MLPs have just freed, and the remainders fit nothing.
    """
    if problem.devices.on_cpu or work.slice_tokens:  # a slice's blocks are too small to be cut from
        return 0
    held = work.activations.held(0, 1, work.keeps_attention, work.spills)
    return int(_HOLES_SHARE * recomputed * held)


def draft(strategy: str, problem: Problem, work: Work, used: dict[str, int], names: list[str], budget: int) -> Plan:
    """`used` and `budget` are those of the fullest of the devices in `names`."""
    devices = problem.devices
    processes = devices.processes(strategy)
    local_processes = len(names) if strategy in IN_LOCKSTEP else 1
    if devices.on_cpu:
        host_bytes = sum(used.values()) + GB
    else:  # a block passes through the host on its way to the card
        host_bytes = PROCESS_BYTES + max(problem.size.largest_layer, problem.size.tables)
    return Plan(
        strategy=strategy,
        processes=processes,
        devices=names,
        micro_batch_tokens=work.split.tokens,
        recomputed_layers=work.recomputed,
        mlp_slice_tokens=work.slice_tokens,
        memory=used,
        budget_bytes=budget,
        reserve_bytes=devices.reserve(budget, processes),
        host_bytes=host_bytes * local_processes,
        keeps_attention=work.keeps_attention and work.recomputed > 0,
    )


def roomiest(problem: Problem) -> tuple[str, int]:
    """The device for a one-device placement, and its budget. On the CPU it has all the processes' shares."""
    devices = problem.devices
    if devices.on_cpu and problem.spec.config.max_memory is None:
        return "cpu", sum(devices.budgets)
    budget = max(devices.budgets)
    return devices.names[devices.budgets.index(budget)], budget
