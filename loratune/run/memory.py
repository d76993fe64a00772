"""The process's memory: measuring it, recognizing when it has run out, and keeping malloc from wasting time."""

import ctypes
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from loratune.plan import Plan
from loratune.sizes import GB, MB

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def set_malloc_thresholds(mmap: int, trim: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, mmap)
        libc.mallopt(_TRIM_THRESHOLD, trim)
        libc.malloc_trim(0)


@contextmanager
def reusing_memory(plan: Plan) -> Iterator[None]:
    """glibc hands large blocks back to the kernel, and every step then pays to fault them in again.

    Keeping them fragments the heap, so it is done only where the plan has room to spare.
    """
    on_cpu = plan.devices[0] == "cpu"
    if on_cpu:
        roomy = plan.spare_bytes > plan.memory["activations"] + GB
        set_malloc_thresholds(*((GB, 2 * GB - 1) if roomy else (32 * MB, 128 * MB)))
    try:
        yield
    finally:
        if on_cpu:
            set_malloc_thresholds(32 * MB, 64 * MB)  # where glibc's own adjustment ends up


def peak_resident_bytes() -> int:
    status = Path("/proc/self/status")
    if match := status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text()):
        return int(match[1]) * 1024  # unlike getrusage, not inherited from the parent
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def peak_bytes(plan: Plan) -> int:
    cards = [device for device in plan.devices if device.startswith("cuda")]
    return max(map(torch.cuda.max_memory_allocated, cards)) if cards else peak_resident_bytes()


def is_out_of_memory(error: BaseException) -> bool:
    phrases = "can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases)
