"""The machine: its cards, its memory, and the launcher (if any) that started this process."""

import math
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import psutil

from loratune.errors import InputError
from loratune.system.sizes import GB, MB, parse_size
from loratune.system.speeds import CARD_MODELS, Speeds, card_speeds, find_card_model, name_words

_MOST_CARDS = 1024
# What may stand beside a chip's name and its size, as in `Tesla V100-SXM2-32GB`.
_OTHER_NAME_WORDS = re.compile(r"NVIDIA|GEFORCE|TESLA|PCIE|NVL|SXM\d?|HBM\dE?")


@dataclass(frozen=True)
class Card:
    index: int  # among the visible cards
    name: str
    free_bytes: int
    capability: tuple[int, int] = (8, 0)
    multiprocessors: int | None = None
    has_kernels: bool = True  # in the installed build of torch

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"

    @property
    def speeds(self) -> Speeds:
        return card_speeds(self.name, self.capability, self.multiprocessors)


@dataclass(frozen=True)
class Launcher:
    """torchrun, accelerate launch or srun, as its environment describes it."""

    name: str
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    deepspeed: bool = False
    settings: dict[str, str] = field(default_factory=dict)  # what an accelerate config has put in the environment


@dataclass(frozen=True)
class Hardware:
    cards: tuple[Card, ...]
    host_bytes: int
    launcher: Launcher | None = None
    one_process: bool = False  # no workers may be started
    unusable_card: str | None = None  # one that the driver lists, where torch sees none
    cores: int = 1  # that compute, in all of this node's processes


@cache
def cpu_flags() -> frozenset[str]:
    """The instruction sets that Linux lists. Elsewhere there are none."""
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return frozenset()
    match = re.search(r"^flags\s*:(.*)$", cpuinfo.read_text(), re.MULTILINE)
    return frozenset(match[1].split() if match else ())


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cgroup_free_bytes(folder: Path, limit_file: str, used_key: str) -> int | None:
    try:
        limit = int((folder / limit_file).read_text())
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        shared = int(stats.get("total_shmem", stats.get("shmem", 0)))
        return limit - int(stats[used_key]) - shared
    except (OSError, ValueError, KeyError):  # no such group, or "max"
        return None


def container_free_bytes(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int | None:
    """What the tightest cgroup above this process still allows. Page cache counts as free."""
    folders = {Path()}
    if own.exists():
        for line in own.read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            folders |= {group, *group.parents}

    free = []
    for folder in folders:
        free.append(_cgroup_free_bytes(root / folder, "memory.max", "anon"))  # cgroup v2
        free.append(_cgroup_free_bytes(root / "memory" / folder, "memory.limit_in_bytes", "total_rss"))  # v1
    return min((size for size in free if size is not None), default=None)


def _number(variable: str, default: int = 0) -> int:
    try:
        return int(os.environ.get(variable, default))
    except ValueError:
        raise InputError(f"{variable} is {os.environ[variable]!r}. Set it to a whole number, or unset it.") from None


def _torchrun() -> Launcher | None:
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    if "LOCAL_RANK" not in os.environ and _number("WORLD_SIZE") <= 1:
        return None
    return Launcher(
        name="accelerate launch" if "ACCELERATE_MIXED_PRECISION" in os.environ else "torchrun",
        rank=_number("RANK"),
        world_size=_number("WORLD_SIZE"),
        local_rank=_number("LOCAL_RANK"),
        local_world_size=_number("LOCAL_WORLD_SIZE", _number("LOCAL_SIZE", 1)),
    )


def _srun() -> Launcher | None:
    tasks = _number("SLURM_STEP_NUM_TASKS", 1)  # set by srun, and not in a batch script's own shell
    if tasks <= 1:
        return None
    return Launcher(
        name="srun",
        rank=_number("SLURM_PROCID"),
        world_size=tasks,
        local_rank=_number("SLURM_LOCALID"),
        local_world_size=math.ceil(tasks / _number("SLURM_STEP_NUM_NODES", 1)),
    )


def detect_launcher() -> Launcher | None:
    """None where this process is on its own. A DeepSpeed launch is reported at any size, so that it is refused."""
    deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true" or "CROSS_RANK" in os.environ
    alone = Launcher("accelerate launch", rank=0, world_size=1, local_rank=0, local_world_size=1)
    launcher = _torchrun() or _srun() or alone
    if launcher.world_size <= 1 and not deepspeed:
        return None
    settings = {key: value for key, value in os.environ.items() if key.startswith(("FSDP_", "ACCELERATE_"))}
    return replace(launcher, deepspeed=deepspeed, settings=settings)


def driver_cards() -> list[str]:
    """The cards that NVIDIA's driver lists, whatever torch makes of them."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.strip().splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def _free_on_card(index: int, uuid: object) -> int:
    """From the driver if it can say: asking torch leaves a context on the card, and fails on a full one."""
    import torch

    query = ["nvidia-smi", f"--id=GPU-{uuid}", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):  # absent, a MIG slice, or unified memory
        return int(subprocess.run(query, capture_output=True, check=True, timeout=30).stdout) * MB
    try:
        return torch.cuda.mem_get_info(index)[0]
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        return 0


def _has_kernels(capability: tuple[int, int]) -> bool:
    """torch only warns of a card that it was not built for, and then fails at the first launch."""
    import torch

    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, major, minor in built:
        # Machine code runs within its generation. PTX, named `compute`, is compiled for any later card.
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return not built  # ROCm's builds have other names


def _cards(launcher: Launcher | None, wanted: list[int] | None) -> tuple[Card, ...]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    torch.cuda.empty_cache()  # workers cannot use what this process has cached
    own = wanted or list(range(count))
    if launcher and own:  # the other ranks report theirs
        own = [own[launcher.local_rank % len(own)]]

    cards = []
    for index in range(count):
        properties = torch.cuda.get_device_properties(index)
        free = _free_on_card(index, properties.uuid) if index in own else properties.total_memory
        capability = (properties.major, properties.minor)
        multiprocessors = properties.multi_processor_count
        cards.append(Card(index, properties.name, free, capability, multiprocessors, _has_kernels(capability)))
    return tuple(cards)


def _unusable_card() -> str | None:
    """A card that is there, and not hidden on purpose, although torch sees none."""
    import torch

    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    listed = driver_cards()
    if listed:
        return listed[0]
    # A container may lack nvidia-smi. torch counts through NVML, which works on a driver of any age.
    return "an NVIDIA card" if torch.cuda.device_count() else None


def _host_bytes() -> int:
    free = psutil.virtual_memory().available
    limit = container_free_bytes()
    if limit is not None:
        free = min(free, limit)
    # What this process holds already counts as ours: plans include the process itself.
    return free + psutil.Process().memory_info().rss


def detect(wanted_cards: list[int] | None = None) -> Hardware:
    """This machine, now. Free memory is asked only of `wanted_cards`, if given."""
    import torch

    launcher = detect_launcher()
    cards = _cards(launcher, wanted_cards)
    processes = launcher.local_world_size if launcher else 1
    return Hardware(
        cards,
        _host_bytes(),
        launcher,
        unusable_card=None if cards else _unusable_card(),
        cores=max(1, min(usable_cores(), torch.get_num_threads() * processes)),
    )


def _card_of_size(size: int) -> Card:
    """A card that is given only by its memory computes like the commonest one of that size."""
    if size < 40 * GB:
        return Card(0, "RTX4090", size)
    if 40 * GB < size <= 48 * GB:
        return Card(0, "A40", size)
    return Card(0, "A100", size)


def _described_card(text: str) -> Card:
    """From `24GB`, `RTX4090` or `A100-80GB`. Raises ValueError."""
    with suppress(ValueError):
        size = parse_size(text)
        if size >= MB:  # a bare 4090 is a name
            return _card_of_size(size)

    model = find_card_model(text)
    if model is None:
        raise ValueError(text)
    size = model.mebibytes * MB
    for word in name_words(text):
        if word != model.chip and not _OTHER_NAME_WORDS.fullmatch(word):
            stated = int(word) * GB if word.isdigit() else parse_size(word)
            is_usual = 0.9 * stated <= size <= stated  # a T4's 16GB are 15 that can be used
            size = size if is_usual else stated
    return Card(0, text.strip(), size, model.capability)


def _described_cards(gpus: str) -> tuple[Card, ...]:
    """From groups such as `2x80GB,RTX4090`. Raises ValueError."""
    cards: list[Card] = []
    for group in gpus.split(","):
        counted = re.fullmatch(r"\s*(\d*)\s*[x\N{MULTIPLICATION SIGN}](.+)", group, re.IGNORECASE)
        count = int(counted[1] or 1) if counted else 1
        card = _described_card(counted[2] if counted else group)
        if len(cards) + count > _MOST_CARDS or card.free_bytes < MB:
            raise ValueError(group)
        cards += [card] * count
    return tuple(replace(card, index=index) for index, card in enumerate(cards))


def imagine(gpus: str | None, ram: str | None) -> Hardware:
    """A machine described as in `--gpus 4xRTX4090 --ram 64GB`. What is not described is taken from this one."""
    machine = replace(detect(), launcher=None)
    try:
        if gpus:
            cards = () if gpus == "0" else _described_cards(gpus)
            machine = replace(machine, cards=cards, unusable_card=None)
        if ram:
            machine = replace(machine, host_bytes=parse_size(ram))
        if machine.host_bytes < MB:
            raise ValueError(ram)
    except ValueError:
        names = ", ".join(model.name for model in CARD_MODELS)
        raise InputError(
            "Describe the machine as in `--gpus 4x40GB --ram 64GB`, `--gpus 8xA100-80GB` or `--gpus 80GB,24GB`. "
            f"Cards known by name: {names}. Give any other by its memory."
        ) from None
    return machine
