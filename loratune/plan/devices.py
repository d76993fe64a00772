"""Which devices a run may use, and which placements the way it was started allows."""

from dataclasses import dataclass, replace
from functools import reduce

import torch

from loratune.config import Config
from loratune.errors import InputError
from loratune.kernels.support import Support, cpu_support, cuda_support
from loratune.plan.plan import IN_LOCKSTEP
from loratune.system.hardware import Card, Hardware, Launcher, cpu_flags
from loratune.system.sizes import GB
from loratune.system.speeds import NETWORK_BYTES, Speeds, cpu_speeds

STRATEGIES = ("ddp", "single", "fsdp", "device_map", "offload")  # in order of preference, where times are close
_ONE_PROCESS = ("single", "device_map", "offload")


@dataclass(frozen=True)
class Devices:
    """The devices of this node that the run may use. With no GPU, each is a process."""

    names: list[str]
    budgets: list[int]
    host_budget: int
    support: Support
    ranks: int  # over all nodes
    strategies: list[str]  # those allowed, in order of preference
    excluded: dict[str, str]  # why each of the others is not
    cards: list[Card]
    cores: int

    @property
    def on_cpu(self) -> bool:
        return not self.cards

    def processes(self, strategy: str) -> int:
        """Over all nodes."""
        return self.ranks if strategy in IN_LOCKSTEP else 1

    def reserve(self, budget: int, ranks: int) -> int:
        """What a device needs beside its tensors."""
        if self.on_cpu:
            return GB + budget // 10  # Python and libraries, and malloc's holes
        nccl = GB if ranks > 1 else 0
        return GB + nccl + budget // 25  # the CUDA context, and fragmentation

    def roomiest(self, count: int) -> list[int]:
        """The places in `names` of the devices with the largest budgets, the largest first."""
        return sorted(range(len(self.names)), key=lambda index: -self.budgets[index])[:count]

    def speeds(self, strategy: str, cards: int = 1) -> Speeds:
        """Of one device that the strategy computes on, where offload takes `cards`. The slowest sets the pace."""
        if self.on_cpu:
            sharing = len(self.names) if strategy in IN_LOCKSTEP else 1
            return cpu_speeds(self.cores / sharing, has_avx512="avx512f" in cpu_flags())
        if strategy in ("single", "offload"):
            return reduce(Speeds.slowest, (self.cards[index].speeds for index in self.roomiest(cards)))
        speeds = reduce(Speeds.slowest, (card.speeds for card in self.cards))
        if self.ranks > len(self.names):  # other nodes
            return replace(speeds, peer_bytes=min(speeds.peer_bytes, NETWORK_BYTES))
        return speeds


def _asked_by(launcher: Launcher | None) -> str | None:
    """The placement that an accelerate config asks for."""
    if launcher is None or launcher.settings.get("ACCELERATE_USE_FSDP", "").lower() != "true":
        return None
    sharding = {launcher.settings.get(key) for key in ("FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD")}
    return "ddp" if sharding & {"NO_SHARD", "3"} else "fsdp"


def _check_launcher(config: Config, launcher: Launcher) -> None:
    alone = "Run `loratune train CONFIG` or `python SCRIPT` with no launcher."
    if launcher.deepspeed:
        raise InputError(f"This is a DeepSpeed launch, and loratune shards by itself (`strategy: fsdp`). {alone}")
    if config.strategy in _ONE_PROCESS:
        raise InputError(
            f"`strategy: {config.strategy}` runs in one process, and {launcher.name} started {launcher.world_size}. "
            + alone
        )
    asked = _asked_by(launcher)
    if asked and config.strategy not in ("auto", asked):
        raise InputError(
            f"The accelerate config asks for {asked}, and `strategy` is {config.strategy}. Remove `strategy`. "
            f"Or: {alone}"
        )
    if launcher.settings.get("FSDP_OFFLOAD_PARAMS", "").lower() == "true":
        raise InputError(f"The accelerate config offloads FSDP's weights. Write `strategy: offload` instead. {alone}")
    if not 0 <= launcher.local_rank < launcher.local_world_size:
        raise InputError(
            f"This process has local rank {launcher.local_rank}, and its environment says that the node has "
            f"{launcher.local_world_size}. Set LOCAL_WORLD_SIZE to the processes on each node, or under srun give "
            "every node equally many."
        )
    count = len(config.devices) if isinstance(config.devices, list) else config.devices
    if count not in ("auto", launcher.world_size, launcher.local_world_size):
        raise InputError(
            f"`devices` asks for {count}, and {launcher.name} started {launcher.world_size}. Remove `devices`."
        )


def _check_driver(hardware: Hardware) -> None:
    """A CUDA build of torch beside a card was meant to use it, and the CPU would take a hundred times as long."""
    if hardware.unusable_card and torch.version.cuda:
        raise InputError(
            f"torch cannot use the GPU ({hardware.unusable_card}). This torch is built for CUDA {torch.version.cuda}, "
            "so the driver is most likely too old. Update the driver, or install a torch for the CUDA version that "
            "`nvidia-smi` shows; `loratune doctor` says more. To run on the CPU, set CUDA_VISIBLE_DEVICES= (empty)."
        )


def _listed_cards(indices: list[int], visible: list[Card]) -> list[Card]:
    if max(indices) >= len(visible):
        raise InputError(
            f"`devices` names GPU {max(indices)}, and {len(visible)} are visible. Indices count from 0 within "
            "CUDA_VISIBLE_DEVICES. Write `devices: auto`, or with no GPU a number of processes."
        )
    return [visible[index] for index in indices]


def _launched_cards(launcher: Launcher, cards: list[Card]) -> list[Card]:
    """One for each of this node's ranks."""
    count = launcher.local_world_size
    if launcher.name == "srun" and len(cards) == 1:  # SLURM may show each task its own card alone
        return cards * count
    if cards and count > len(cards):
        raise InputError(
            f"{launcher.name} started {count} processes on this node (LOCAL_WORLD_SIZE), and they have "
            f"{len(cards)} GPUs. Start {len(cards)} processes a node."
        )
    return cards[:count]


def _cards(config: Config, hardware: Hardware) -> list[Card]:
    cards = list(hardware.cards)
    if isinstance(config.devices, list):
        cards = _listed_cards(config.devices, cards)
    if hardware.launcher:
        return _launched_cards(hardware.launcher, cards)
    if not cards or not isinstance(config.devices, int):
        return cards
    if config.devices > len(cards):
        raise InputError(
            f"{config.devices} devices are asked for, and {len(cards)} GPUs are visible. Write `devices: {len(cards)}`."
        )
    emptiest = sorted(cards, key=lambda card: -card.free_bytes)[: config.devices]
    return sorted(emptiest, key=lambda card: card.index)


def _excluded(config: Config, launcher: Launcher | None, count: int, on_cpu: bool) -> dict[str, str]:
    """The strategies that are not considered, and why."""
    if config.strategy != "auto":
        return {name: f"`strategy` asks for {config.strategy}" for name in STRATEGIES if name != config.strategy}
    asked = _asked_by(launcher)
    if asked:
        return {name: f"the accelerate config asks for {asked}" for name in STRATEGIES if name != asked}
    if launcher:
        return dict.fromkeys(_ONE_PROCESS, f"{launcher.name} started several processes")
    if count == 1:
        return dict.fromkeys((*IN_LOCKSTEP, "device_map"), "it needs more than one device")
    if on_cpu:
        return {"device_map": "with no GPU, all layers share one memory"}
    return {}


def _check_build(cards: list[Card]) -> None:
    for card in cards:
        if not card.has_kernels:
            major, minor = card.capability
            raise InputError(
                f"torch {torch.__version__} has no kernels for {card.device} ({card.name}, sm{major}{minor}). Install "
                "a build for this card, as https://pytorch.org/get-started lists them: older cards need one for "
                "CUDA 12.6. Or leave the card out, with `devices` or CUDA_VISIBLE_DEVICES."
            )


def _cpu_processes(config: Config, launcher: Launcher | None) -> int:
    if launcher:
        return launcher.local_world_size
    return config.devices if isinstance(config.devices, int) else 1


def _within(size: int, limit: int | None) -> int:
    return size if limit is None else min(size, limit)


def select_devices(config: Config, hardware: Hardware) -> Devices:
    """Refuses a launch that contradicts the config, or that the machine cannot serve."""
    launcher = hardware.launcher
    _check_driver(hardware)
    if launcher:
        _check_launcher(config, launcher)

    cards = _cards(config, hardware)
    _check_build(cards)
    if cards:
        names = [card.device for card in cards]
        free = [card.free_bytes for card in cards]
        support = cuda_support(min(card.capability for card in cards))
    else:
        count = _cpu_processes(config, launcher)
        names = ["cpu"] * count
        free = [hardware.host_bytes // count] * count
        support = cpu_support()

    ranks = launcher.world_size if launcher else len(names)
    excluded = _excluded(config, launcher, ranks, on_cpu=not cards)
    possible = _ONE_PROCESS if hardware.one_process else STRATEGIES
    return Devices(
        names=names,
        budgets=[_within(size, config.max_memory) for size in free],
        host_budget=_within(hardware.host_bytes, config.max_host_memory),
        support=support,
        ranks=ranks,
        strategies=[name for name in possible if name not in excluded],
        excluded=excluded,
        cards=cards,
        cores=hardware.cores,
    )


def for_one_process(config: Config, hardware: Hardware) -> tuple[Hardware, dict[str, object]]:
    """The hardware and the config changes for generating, which runs in the calling process."""
    launcher = hardware.launcher
    changes: dict[str, object] = {"micro_batch_tokens": "auto"}
    if config.strategy in IN_LOCKSTEP:
        changes["strategy"] = "auto"
    if launcher or not hardware.cards:
        changes["devices"] = "auto"
    if launcher:
        _check_launcher(config, launcher)
        own_card = _cards(config, hardware)[launcher.local_rank : launcher.local_rank + 1]
        host_bytes = hardware.host_bytes // launcher.local_world_size
        hardware = replace(hardware, cards=tuple(own_card), host_bytes=host_bytes, launcher=None)
    return replace(hardware, one_process=True), changes
