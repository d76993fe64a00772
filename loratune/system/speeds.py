"""How fast a card or a CPU is taken to be. The figures are assumptions for the planner's estimates, never timings."""

import re
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

_TERA = 1e12
_GIGA = 1e9


@dataclass(frozen=True)
class Speeds:
    """What one device sustains in a second."""

    half_flops: float  # in bf16 or fp16 products
    int8_ops: float
    fp8_flops: float
    fp32_flops: float
    memory_bytes: float
    bus_bytes: float  # to or from the host's memory
    peer_bytes: float  # from the other devices, in an all-gather

    def slowest(self, other: "Speeds") -> "Speeds":
        """Each rate at the lower of the two."""
        return Speeds(*map(min, astuple(self), astuple(other)))


DISK_BYTES = 3 * _GIGA  # an NVMe drive
NETWORK_BYTES = 12 * _GIGA  # 100 Gbit/s between nodes


class CardModel(NamedTuple):
    """A row of the table. Rates are what large products and copies sustain, well below the makers' peaks."""

    name: str
    mebibytes: int
    capability: tuple[int, int]
    multiprocessors: int
    half_teraflops: float
    int8_teraops: float
    fp8_teraflops: float  # 0 where it has no such products
    fp32_teraflops: float
    memory_gigabytes: float
    bus_gigabytes: float
    peer_gigabytes: float  # NVLink where the card has it. GeForce cards reach each other through the host's memory

    @property
    def chip(self) -> str:
        return self.name.removeprefix("RTX")


CARD_MODELS = (
    CardModel("V100", 16384, (7, 0), 80, 90, 90, 0, 13, 760, 12, 110),
    CardModel("T4", 15360, (7, 5), 40, 28, 55, 0, 4, 240, 12, 6),
    CardModel("A100", 40960, (8, 0), 108, 235, 370, 0, 18, 1550, 25, 200),
    CardModel("A10G", 23028, (8, 6), 80, 62, 120, 0, 20, 500, 25, 12),
    CardModel("A40", 46068, (8, 6), 84, 110, 190, 0, 22, 590, 25, 12),
    CardModel("A6000", 49140, (8, 6), 84, 115, 200, 0, 23, 650, 25, 12),
    CardModel("RTX3090", 24576, (8, 6), 82, 62, 170, 0, 22, 800, 25, 5),
    CardModel("L4", 23034, (8, 9), 58, 55, 110, 105, 12, 250, 25, 12),
    CardModel("L40S", 46068, (8, 9), 142, 220, 380, 370, 42, 730, 25, 12),
    CardModel("RTX4090", 24564, (8, 9), 128, 145, 400, 270, 52, 860, 25, 5),
    CardModel("H100", 81559, (9, 0), 132, 620, 780, 1150, 48, 2850, 50, 350),
    CardModel("H200", 143771, (9, 0), 132, 620, 780, 1150, 48, 4100, 50, 350),
    CardModel("B200", 183359, (10, 0), 148, 1300, 1500, 2500, 60, 6500, 50, 650),
    CardModel("RTX5090", 32607, (12, 0), 170, 190, 520, 380, 65, 1520, 50, 10),
)


def name_words(name: str) -> list[str]:
    """`NVIDIA A100-SXM4-80GB` as NVIDIA, A100, SXM4, 80GB. `RTX4090` and `RTX 4090` both give 4090."""
    return re.findall(r"[A-Z0-9.]+", name.upper().replace("RTX", " "))


def find_card_model(name: str) -> CardModel | None:
    words = name_words(name)
    return next((model for model in CARD_MODELS if model.chip in words), None)


def _nearest_model(name: str, capability: tuple[int, int], multiprocessors: int | None) -> CardModel:
    """The table's card of the closest generation, then of the same market, then of the closest size."""

    def distance(model: CardModel) -> tuple[int, int, bool, int]:
        major, minor = model.capability
        other_market = model.name.startswith("RTX") != ("GEFORCE" in name.upper())
        size = abs(model.multiprocessors - (multiprocessors or model.multiprocessors))
        return abs(major - capability[0]), abs(minor - capability[1]), other_market, size

    return min(CARD_MODELS, key=distance)


def card_speeds(name: str, capability: tuple[int, int], multiprocessors: int | None) -> Speeds:
    """The table's rates for this card or its nearest kin, in proportion to its multiprocessors."""
    known = find_card_model(name)
    model = known or _nearest_model(name, capability, multiprocessors)
    scale = multiprocessors / model.multiprocessors if multiprocessors else 1
    speeds = Speeds(
        half_flops=model.half_teraflops * _TERA * scale,
        int8_ops=model.int8_teraops * _TERA * scale,
        fp8_flops=(model.fp8_teraflops or model.half_teraflops) * _TERA * scale,
        fp32_flops=model.fp32_teraflops * _TERA * scale,
        memory_bytes=model.memory_gigabytes * _GIGA * scale,
        bus_bytes=model.bus_gigabytes * _GIGA,
        peer_bytes=model.peer_gigabytes * _GIGA,
    )
    # NVLink joins all the cards of a box only in their SXM form.
    if known is None or {"PCIE", "NVL"} & set(name_words(name)):
        return replace(speeds, peer_bytes=min(speeds.peer_bytes, speeds.bus_bytes / 2))
    return speeds


def cpu_speeds(cores: float, has_avx512: bool) -> Speeds:
    """A server core of the last few years. The bf16 and int8 rates hold only where it has those instructions."""
    memory_bytes = min(8 * cores, 100) * _GIGA
    return Speeds(
        half_flops=220 * _GIGA * cores,
        int8_ops=350 * _GIGA * cores,
        fp8_flops=0,
        fp32_flops=(90 if has_avx512 else 60) * _GIGA * cores,
        memory_bytes=memory_bytes,
        bus_bytes=memory_bytes,
        peer_bytes=1 * _GIGA,  # gloo, through the loopback interface
    )
