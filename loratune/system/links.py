"""Copies from one card to another. Some machines lose their data and report no error."""

from collections.abc import Sequence
from itertools import permutations

import torch

_NUMBERS = 2**18
LINK_REMEDY = (
    "This is a fault of the machine: turn off the IOMMU or PCIe's ACS in its firmware, or update NVIDIA's driver. "
    "Until then write `devices: 1`, or `strategy: ddp` or `fsdp` with NCCL_P2P_DISABLE=1."
)


def broken_link(devices: Sequence[str]) -> str | None:
    """The first copy between two of these devices that does not arrive whole, in words."""
    for number, (source, target) in enumerate(permutations(dict.fromkeys(devices), 2)):
        # Other values for each pair, since the allocator hands out the memory of the last copy again.
        sent = torch.arange(_NUMBERS, dtype=torch.int32) + number
        arrived = sent.to(source).to(target)
        if not torch.equal(arrived, sent.to(target)):
            return f"data copied from {source} to {target} arrives changed"
    return None
