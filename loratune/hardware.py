"""The machine: its cards, its memory, and the launcher (if any) that started this process."""

import os
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import psutil

from loratune.errors import InputError
from loratune.sizes import parse_size


@dataclass(frozen=True)
class Card:
    index: int  # among the visible cards
    name: str
    free_bytes: int
    capability: tuple[int, int] = (8, 0)
    kind: str = "cuda"

    @property
    def device(self) -> str:
        return f"{self.kind}:{self.index}"


@dataclass(frozen=True)
class Launcher:
    """torchrun, accelerate launch or srun, as its environment describes it."""

    name: str
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    wants: str | None = None  # the placement that the launcher's own config asks for
    settings: dict[str, str] = field(default_factory=dict)  # an accelerate config's FSDP settings


@dataclass(frozen=True)
class Hardware:
    cards: tuple[Card, ...]
    host_bytes: int
    launcher: Launcher | None = None
    one_process: bool = False  # no workers may be started


@cache
def cpu_flags() -> frozenset[str]:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"^flags\s*:(.*)$", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return frozenset(match[1].split() if match else ())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def container_free_bytes(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int | None:
    """What the tightest cgroup above this process still allows. Page cache counts as free."""
    groups = [line.split(":", 2)[2].lstrip("/") for line in own.read_text().splitlines()] if own.exists() else []
    folders = {folder for group in ["", *groups] for folder in (Path(group), *Path(group).parents)}
    free = []
    for base, limit_file, used_key in (
        (root, "memory.max", "anon"),
        (root / "memory", "memory.limit_in_bytes", "total_rss"),
    ):
        for folder in folders:
            try:
                stats = dict(line.split() for line in (base / folder / "memory.stat").read_text().splitlines())
                free.append(int((base / folder / limit_file).read_text()) - int(stats[used_key]))
            except (OSError, ValueError, KeyError):  # no such group, or "max"
                continue
    return min(free, default=None)


def detect_launcher() -> Launcher | None:
    env = os.environ
    deepspeed = env.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true" or "CROSS_RANK" in env
    if "RANK" in env and "WORLD_SIZE" in env and ("LOCAL_RANK" in env or int(env["WORLD_SIZE"]) > 1):
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        local_rank, local_size = (
            int(env.get("LOCAL_RANK", 0)),
            int(env.get("LOCAL_WORLD_SIZE", env.get("LOCAL_SIZE", 1))),
        )
        name = "accelerate launch" if "ACCELERATE_MIXED_PRECISION" in env else "torchrun"
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # set by srun, and not in a batch script's own shell
        rank, size, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"])
        name, local_size = "srun", -(-size // int(env.get("SLURM_STEP_NUM_NODES", 1)))
    elif deepspeed:
        name, rank, size, local_rank, local_size = "accelerate launch", 0, 1, 0, 1
    else:
        return None
    settings = {
        key: value for key, value in env.items() if key.startswith("FSDP_") or key == "ACCELERATE_MIXED_PRECISION"
    }
    wants = None
    if deepspeed:
        wants = "deepspeed"
    elif env.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        unsharded = {settings.get("FSDP_SHARDING_STRATEGY"), settings.get("FSDP_RESHARD_AFTER_FORWARD")} & {
            "NO_SHARD",
            "3",
        }
        wants = "ddp" if unsharded else "fsdp"
    return Launcher(name, rank, size, local_rank, local_size, wants, settings) if size > 1 or deepspeed else None


def _cards(launcher: Launcher | None, wanted: list[int] | None) -> tuple[Card, ...]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = []
    for index in range(count):
        properties = torch.cuda.get_device_properties(index)
        free = properties.total_memory
        # Asking for free memory leaves a context on the card, so only cards that this process may use are asked.
        if index == launcher.local_rank % count if launcher else wanted is None or index in wanted:
            cached = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
            free = torch.cuda.mem_get_info(index)[0] + cached
        cards.append(Card(index, properties.name, free, (properties.major, properties.minor)))
    return tuple(cards)


def detect(wanted_cards: list[int] | None = None) -> Hardware:
    free, limit = psutil.virtual_memory().available, container_free_bytes()
    # What this process holds already counts as ours: plans include the process itself.
    host_bytes = min(free, free if limit is None else limit) + psutil.Process().memory_info().rss
    launcher = detect_launcher()
    return Hardware(_cards(launcher, wanted_cards), host_bytes, launcher)


def imagine(gpus: str | None, ram: str | None) -> Hardware:
    """A machine described as in `--gpus 4x40GB --ram 64GB`. What is not described is taken from this one."""
    here = detect()
    try:
        host_bytes = parse_size(ram) if ram else here.host_bytes
        sizes = []
        for group in gpus.lower().split(",") if gpus and gpus != "0" else []:
            count, _, size = group.rpartition("x")
            sizes += [parse_size(size)] * int(count or 1)
        if min([host_bytes, *sizes]) < 2**20 or len(sizes) > 1024:
            raise ValueError
    except ValueError:
        raise InputError("Describe the machine as in `--gpus 4x40GB --ram 64GB` or `--gpus 80GB,24GB`.") from None
    cards = tuple(Card(index, "GPU", size) for index, size in enumerate(sizes)) if gpus else here.cards
    return Hardware(cards, host_bytes)
