"""The offload placement's footprint: what stays on the device, in pinned RAM and on disk."""

from dataclasses import replace

from loratune.model.prequantized import stored_quantization
from loratune.plan.footprints import PROCESS_BYTES, Problem, Work, make, memory, roomiest
from loratune.plan.plan import Plan, Tiers
from loratune.sizes import pinned_size

_GOLDEN_RATIO = 0.6180339887


def _fill(homes: list[str], tier: str, sizes: list[int], room: int) -> int:
    """Move layers from the disk to `tier`, evenly spread so that fetching always has computing to hide behind."""
    used = 0
    for index in sorted(range(len(homes)), key=lambda index: index * _GOLDEN_RATIO % 1):
        if homes[index] == "disk" and used + sizes[index] <= room:
            homes[index], used = tier, used + sizes[index]
    return used


def offload(problem: Problem, work: Work) -> Plan:
    size, devices, each, blueprint = problem.size, problem.devices, work.activations, problem.blueprint
    config, on_cpu, layers = blueprint.config, devices.on_cpu, len(size.layers)
    names, budget = roomiest(problem)
    sizes = [layer.matrices for layer in size.layers]
    step_hidden = each.hidden * problem.data.step_tokens // work.tokens + 1

    # What every offloaded run needs. Without replay, micro-batches run one after another and nothing spills.
    if blueprint.shortcuts.replay:
        working = work.count * (each.entry - each.hidden) + 2 * each.hidden + max(*each.work, each.tail)
        inputs = layers * step_hidden
    else:
        working, inputs = each.peak(layers), 0
    weights, trained, buffers = size.small + size.rest.matrices, size.trained(size.adapters), 2 * size.largest_layer
    # Reading a layer that is stored in another layout takes a second copy of it, on the host.
    reading = size.largest_layer if stored_quantization(blueprint.model_config) or size.has_experts else 0
    table_tile = min(size.tables, 2 * devices.support.tile_elements * 4)
    buffers += reading * on_cpu
    spare = budget - devices.reserve(budget, 1) - sum(memory(weights, trained, working, buffers).values())

    tables_on_disk = size.tables > max(spare // 2, table_tile)
    weights, buffers = (weights, buffers + table_tile) if tables_on_disk else (weights + size.tables, buffers)
    spare -= table_tile if tables_on_disk else size.tables

    # Keeping every layer's activations saves a third of the computing; keeping its input saves only a copy.
    graphs = (sum(each.kept) + each.hidden + each.tail_kept) * step_hidden // each.hidden
    keep_graphs = blueprint.shortcuts.replay and work.recomputed == 0 and graphs <= spare // 2
    if keep_graphs:
        passing = max(each.tail, *(most - kept for most, kept in zip(each.work, each.kept, strict=True)))
        graphs -= max(*each.work, each.tail) - passing  # the running layer's activations are among those kept
        on_device, inputs, working = step_hidden, step_hidden, working + graphs
        spare -= graphs
    else:
        on_device = inputs if inputs <= spare // 2 else max(0, min(spare, spare // 2 if on_cpu else 2 * step_hidden))
    spare = int(spare - 0.03 * (working + on_device) - on_device)

    homes, staging = ["disk"] * layers, 0 if on_cpu else pinned_size(size.largest_layer, on_cpu) + reading
    if on_cpu:  # one memory serves both tiers, so there is a RAM tier only on request
        host_room = max(0, min(config.max_host_memory or 0, spare))
        spare -= host_room
    else:
        host_room = max(0, int(devices.host_budget * 0.9) - PROCESS_BYTES - staging)
    weights += _fill(homes, "device", sizes, spare)
    on_host = min(pinned_size(each.hidden, on_cpu) * work.count * layers if inputs > on_device else 0, host_room // 2)
    host = on_host + _fill(homes, "host", [pinned_size(own, on_cpu) for own in sizes], host_room - on_host)
    spilled = inputs - on_device
    on_disk = max(
        0, spilled + (2 * step_hidden if spilled else 0) - on_host * each.hidden // pinned_size(each.hidden, on_cpu)
    )
    if set(homes) == {"device"}:
        buffers -= 2 * size.largest_layer + reading * on_cpu

    streamed = sum(own for own, home in zip(sizes, homes, strict=True) if home != "device")
    passes = 2 if blueprint.shortcuts.replay else 2 * work.count
    moved = passes * streamed + 3 * spilled + work.count * size.tables // 2 * tables_on_disk
    cached = size.layer_matrices if blueprint.quantizes_on_load else 0
    used = memory(weights, trained, working + on_device, buffers + host * on_cpu)
    plan = make("offload", problem, replace(work, recomputed=0 if keep_graphs else layers), used, names, budget)
    return replace(
        plan,
        host_bytes=plan.host_bytes if on_cpu else PROCESS_BYTES + staging + host,
        disk_bytes=cached + on_disk,
        tiers=Tiers(homes, tables_on_disk, {"device": on_device, "host": on_host, "disk": on_disk}, moved),
    )
