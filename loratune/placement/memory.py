"""The process's memory: measuring it, recognizing when it has run out, and keeping malloc from wasting time."""

import ctypes
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from loratune.plan import Plan
from loratune.system.sizes import GB, MB

_TRIM_THRESHOLD = -1  # this and the next are from malloc.h
_MMAP_THRESHOLD = -3
NEVER = -1  # as a trim threshold
_SECONDS_BETWEEN_LOOKS = 0.02


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def set_malloc_thresholds(mmap: int, trim: int) -> None:
    """glibc maps blocks above `mmap` bytes on their own, and gives back free heap above `trim` bytes."""
    libc = _glibc()
    if libc:
        libc.mallopt(_MMAP_THRESHOLD, mmap)
        libc.mallopt(_TRIM_THRESHOLD, trim)
        libc.malloc_trim(0)


def _trim_above(ample: float, most: float, libc: ctypes.CDLL, done: threading.Event) -> None:
    process = psutil.Process()
    while not done.wait(_SECONDS_BETWEEN_LOOKS):
        if process.memory_info().rss > min(ample, most):
            libc.malloc_trim(0)
            # What is left is in use, such as a large cache of keys and values. Trimming again would only cost time.
            ample = max(ample, process.memory_info().rss + GB)


@contextmanager
def reusing_memory(plan: Plan) -> Iterator[None]:
    """glibc hands large blocks back to the kernel, and every step on a CPU then pays to fault them in again.

    Keeping them fragments the heap, so a thread gives the holes back when the process nears its budget, or
    is far above its plan.
    """
    libc = _glibc()
    if plan.devices[0] != "cpu" or libc is None:
        yield
        return
    if plan.spare_bytes > plan.memory["activations"] + GB:
        set_malloc_thresholds(GB, NEVER)
    else:
        set_malloc_thresholds(32 * MB, 128 * MB)
    ample = psutil.Process().memory_info().rss + plan.device_bytes + 2 * plan.memory["activations"] + 2 * GB
    most = 0.88 * plan.budget_bytes
    done = threading.Event()
    watcher = threading.Thread(target=_trim_above, args=(ample, most, libc, done), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        set_malloc_thresholds(32 * MB, 64 * MB)  # where glibc's own adjustment ends up


def peak_resident_bytes() -> int:
    """The most RAM that this process has held."""
    status = Path("/proc/self/status")
    match = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    if match:
        return int(match[1]) * 1024  # unlike getrusage, not inherited from the parent
    try:
        import resource
    except ImportError:  # Windows
        memory = psutil.Process().memory_info()
        return getattr(memory, "peak_wset", memory.rss)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def reset_peaks() -> None:
    """Forget what this process held before, so that a run reports its own peak."""
    with suppress(OSError):  # only Linux can do this for RAM
        Path("/proc/self/clear_refs").write_text("5")
    if torch.cuda.is_initialized():
        for card in range(torch.cuda.device_count()):
            if torch.cuda.max_memory_allocated(card):
                torch.cuda.reset_peak_memory_stats(card)


def peak_bytes(plan: Plan) -> int:
    """On the fullest card, or with no card in RAM."""
    cards = [device for device in plan.devices if device.startswith("cuda")]
    return max(map(torch.cuda.max_memory_allocated, cards)) if cards else peak_resident_bytes()


def is_out_of_memory(error: BaseException) -> bool:
    phrases = "can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases)
