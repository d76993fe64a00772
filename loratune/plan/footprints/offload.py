"""The offload placement's footprint: what stays on each device, in pinned RAM and on disk."""

from collections.abc import Sequence
from dataclasses import replace

from loratune.plan.footprints.draft import PROCESS_BYTES, draft, memory, roomiest
from loratune.plan.footprints.spill import pinnable_bytes, with_spilled_inputs
from loratune.plan.plan import Plan, Tiers
from loratune.plan.work import Problem, Work
from loratune.weights.prequantized import stored_quantization

_GOLDEN_RATIO = 0.6180339887
_MARGIN = 0.03  # of the activations: a little more than the one that `memory` will add


def _fill(homes: list[str], layers: Sequence[int], tier: str, sizes: list[int], room: int) -> int:
    """Move some of these layers from the disk to `tier`, evenly spread so that fetching has computing to hide behind.

    Returns the bytes that they take.
    """
    used = 0
    for place in sorted(range(len(layers)), key=lambda place: place * _GOLDEN_RATIO % 1):
        layer = layers[place]
        if homes[layer] == "disk" and used + sizes[layer] <= room:
            homes[layer] = tier
            used += sizes[layer]
    return used


def _step_hidden(problem: Problem, work: Work) -> int:
    """The bytes of one layer's inputs, for all of a step's micro-batches."""
    if not problem.spec.shortcuts.replay:  # they run one after another
        return 0
    step_tokens = round(problem.data.step_tokens * work.split.padding)
    return -(-work.activations.hidden * step_tokens // work.split.tokens)


def _reading_bytes(problem: Problem) -> int:
    """Reading a layer that is stored in another layout takes a second copy of it, on the host."""
    converts = stored_quantization(problem.spec.model_config) or problem.size.has_experts
    return problem.size.largest_layer if converts else 0


class _Device:
    """One device's memory. It starts with what any run needs, and `spare` is handed out from there."""

    def __init__(self, problem: Problem, work: Work, number: int, budget: int) -> None:
        size = problem.size
        self._problem = problem
        self._work = work
        self._has_head = number == 0
        self.budget = budget
        self.layers = range(number, len(size.layers), work.cards)

        blocks = [size.layers[layer] for layer in self.layers]
        self.weights = sum(block.small for block in blocks)
        if self._has_head:
            blocks.append(size.rest)
            self.weights += size.rest.small + size.rest.matrices
        self.trained = size.trained(sum(block.adapters for block in blocks))
        self.activations = self._working()
        self.layer_buffers = 2 * size.largest_layer + (_reading_bytes(problem) if problem.devices.on_cpu else 0)
        self.other_buffers = 0

    def _working(self) -> int:
        """The activations that are in use at one moment."""
        each = self._work.activations
        if not self._problem.spec.shortcuts.replay:
            return each.peak(len(self.layers), spills=self._work.spills)
        position_tables = self._work.split.count * (each.entry - each.hidden)
        in_hand = 2  # the running layer's input, and the next one's on its way
        if self._work.cards > 1:
            in_hand += 1  # the last output, until the next card has it
        return position_tables + in_hand * each.hidden + max(*each.work, each.tail if self._has_head else 0)

    def graph_bytes(self) -> int:
        """What it takes beyond `_working` to keep all of a step's activations, and recompute nothing."""
        each = self._work.activations
        kept = sum(each.kept[layer] for layer in self.layers) + each.hidden + each.tail_kept
        passing = max(each.tail, *(most - own for most, own in zip(each.work, each.kept, strict=True)))
        among_kept = max(*each.work, each.tail) - passing  # the running layer's own
        return kept * _step_hidden(self._problem, self._work) // each.hidden - among_kept

    def memory(self) -> dict[str, int]:
        buffers = self.layer_buffers + self.other_buffers
        return memory(
            self.weights, self.trained, self.activations, buffers, self._problem.cache_bytes(len(self.layers))
        )

    @property
    def spare(self) -> int:
        return self.budget - self._problem.devices.reserve(self.budget, 1) - sum(self.memory().values())


def _place_tables(problem: Problem, first: _Device) -> bool:
    """Whether the embedding and the head stay on the disk."""
    tables = problem.size.tables
    two_tiles = min(tables, 2 * problem.devices.support.tile_elements * 4)
    if tables > max(first.spare // 2, two_tiles):
        first.other_buffers += two_tiles
        return True
    first.weights += tables
    return False


def _keep_activations(problem: Problem, work: Work, devices: list[_Device]) -> bool:
    """Keeping every layer's activations saves a third of the computing; keeping its input saves only a copy."""
    if work.recomputed or not problem.spec.shortcuts.replay:
        return False
    if any(device.graph_bytes() > device.spare // 2 for device in devices):
        return False
    for device in devices:
        device.activations += device.graph_bytes()
    return True


def _place_inputs(problem: Problem, work: Work, devices: list[_Device], inputs: int) -> int:
    """The bytes of layer inputs that stay on each device.

    The running hidden states come first. Saved inputs stay if they are small beside the layers that they would oust.
    """
    spare = max(0, int(min(device.spare for device in devices) * (1 - _MARGIN)))
    running = _step_hidden(problem, work)
    on_their_way = 0
    if inputs <= spare // 2:
        staying = inputs
    elif running <= spare:
        staying = max(running, spare // 2) if problem.devices.on_cpu else running
    else:
        if work.split.count > 1:  # another micro-batch's running state is coming, and a third's is going
            on_their_way = 2 * work.activations.hidden
        staying = max(0, spare - on_their_way)
    for device in devices:
        device.activations += staying + on_their_way
    return staying


def _place_more_inputs(work: Work, devices: list[_Device], wanted: int) -> int:
    """Once no layer is left to place, saved inputs may take half of what is spare. Returns the bytes that do."""
    hidden = work.activations.hidden
    spare = max(0, min(device.spare for device in devices))
    staying = min(wanted, spare // 2 // hidden * hidden)
    for device in devices:
        device.activations += staying
    return staying


def _moved_bytes(problem: Problem, work: Work, tiers: Tiers) -> int:
    """To, from and between the devices, in a step."""
    count = work.split.count
    layers = zip(problem.size.layers, tiers.layer_homes, strict=True)
    streamed = sum(layer.matrices for layer, home in layers if home != "device")
    moved = 2 * streamed * (1 if problem.spec.shortcuts.replay else count)
    moved += 2 * work.cards * (tiers.input_bytes["host"] + tiers.input_bytes["disk"])

    # A running state that does not fit is fetched once more, and its gradient goes out and comes back.
    step_hidden = _step_hidden(problem, work)
    if count > 1:
        moved += 3 * len(tiers.layer_homes) * max(0, step_hidden - tiers.input_bytes["device"])
    if work.cards > 1:
        moved += 2 * len(tiers.layer_homes) * step_hidden
    if tiers.tables_on_disk:
        moved += count * work.pieces * problem.size.tables // 2
    return moved


def _chosen_devices(problem: Problem, work: Work) -> dict[str, int]:
    """Their budgets, by name. The first has the most, since it also holds the embedding and the head."""
    devices = problem.devices
    if work.cards == 1:
        return dict([roomiest(problem)])
    return {devices.names[index]: devices.budgets[index] for index in devices.roomiest(work.cards)}


def _place_resident_layers(problem: Problem, devices: list[_Device], withheld: int) -> list[str]:
    """Each layer's home so far: the device, or else the disk. `withheld` bytes of each device are for other uses."""
    sizes = [layer.matrices for layer in problem.size.layers]
    homes = ["disk"] * len(sizes)
    for device in devices:
        room = device.spare - withheld
        if sum(sizes[layer] for layer in device.layers) <= room + device.layer_buffers:  # nothing is streamed
            room += device.layer_buffers
            device.layer_buffers = 0
        device.weights += _fill(homes, device.layers, "device", sizes, room)
    return homes


def _place_on_host(problem: Problem, homes: list[str], inputs: int, room: int) -> tuple[int, int]:
    """The bytes of layer inputs and of layers that RAM takes. Inputs come first, since on disk they need writing."""
    sizes = [layer.matrices for layer in problem.size.layers]
    inputs_on_host = min(inputs, room)
    return inputs_on_host, _fill(homes, range(len(homes)), "host", sizes, room - inputs_on_host)


def _staging_bytes(problem: Problem, homes: list[str], devices: list[_Device]) -> int:
    """Each card that reads layers from disk has pinned memory for one."""
    readers = [device for device in devices if any(homes[layer] == "disk" for layer in device.layers)]
    return 0 if problem.devices.on_cpu else len(readers) * problem.size.largest_layer


def footprint(problem: Problem, work: Work) -> Plan:
    """Device memory goes first to what every run needs, then to the tables, to activations, and last to layers."""
    on_cpu = problem.devices.on_cpu
    budgets = _chosen_devices(problem, work)
    devices = [_Device(problem, work, number, budget) for number, budget in enumerate(budgets.values())]
    first = devices[0]
    tables_on_disk = _place_tables(problem, first)
    kept = _keep_activations(problem, work, devices)

    # Every device gets the same room for layer inputs: the running ones, and those that its layers save.
    saved_layers = 0 if kept else len(first.layers)
    inputs = (1 + saved_layers) * _step_hidden(problem, work)
    on_device = _place_inputs(problem, work, devices, inputs)

    # With no card, one memory serves both tiers, so there is a RAM tier only on request.
    cpu_ram_tier = max(0, min(problem.spec.config.max_host_memory or 0, first.spare)) if on_cpu else 0
    homes = _place_resident_layers(problem, devices, cpu_ram_tier)
    if set(homes) == {"device"} and not cpu_ram_tier:
        on_device += _place_more_inputs(work, devices, inputs - on_device)

    # A block passes through unpinned memory as it is loaded.
    loading = max(problem.size.largest_layer + _reading_bytes(problem), 0 if tables_on_disk else problem.size.tables)
    unpinned = PROCESS_BYTES + loading
    room = cpu_ram_tier if on_cpu else pinnable_bytes(problem, unpinned + _staging_bytes(problem, homes, devices))
    spilled = work.cards * (inputs - on_device)
    inputs_on_host, layers_on_host = _place_on_host(problem, homes, spilled, room)
    if on_cpu:
        first.other_buffers += inputs_on_host + layers_on_host
    pinned = 0 if on_cpu else inputs_on_host + layers_on_host + _staging_bytes(problem, homes, devices)

    on_host = inputs_on_host // work.cards
    on_disk = inputs - on_device - on_host
    if on_disk:  # a tensor that RAM has no room for goes to disk whole
        on_disk += work.activations.hidden
    tiers = Tiers(homes, tables_on_disk, {"device": on_device, "host": on_host, "disk": on_disk}, moved_bytes=0)
    cached = [layer.matrices for layer, home in zip(problem.size.layers, homes, strict=True) if home == "disk"]

    fullest = min(devices, key=lambda device: device.spare)
    work = replace(work, recomputed=0 if kept else len(homes))
    plan = draft("offload", problem, work, fullest.memory(), list(budgets), fullest.budget)
    plan = replace(
        plan,
        host_bytes=plan.host_bytes if on_cpu else unpinned + pinned,
        pinned_bytes=pinned,
        disk_bytes=work.cards * on_disk + (sum(cached) if problem.spec.quantizes_on_load else 0),
        tiers=replace(tiers, moved_bytes=_moved_bytes(problem, work, tiers)),
    )
    return with_spilled_inputs(problem, work, plan, len(homes) * work.activations.hidden)
