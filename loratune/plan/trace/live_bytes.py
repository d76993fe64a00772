"""Count the memory of tensors as ops create them and Python frees them."""

import inspect
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loratune.model.recompute import is_fused_attention
from loratune.system.internals import dispatch_mode_class

_NOT_CALLERS = (str(Path(torch.__file__).parent), __file__)


# An op and the line that called it. The same site does the same work at any number of tokens.
Site = str


def _site(op: str) -> Site:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{op} in {frame.f_code.co_qualname}, line {frame.f_lineno}" if frame else op


def _tensors(result: object) -> list[Tensor]:
    items = result if isinstance(result, tuple | list) else [result]
    return [item for item in items if isinstance(item, Tensor) and item.device.type != "meta"]


def _scratch(op: str, args: tuple[Tensor, ...]) -> int:
    """What a kernel allocates for itself, and so no op returns."""
    if "varlen_attn_backward" not in op:
        return 0
    # Flash attention sums the queries' gradient in fp32, and finds the keys' and values' for each query head.
    _, queries, keys, *_ = args
    has_groups = keys.shape != queries.shape
    return 4 * queries.numel() + (2 * queries.nbytes if has_groups else 0)


class LiveBytes(dispatch_mode_class()):  # type: ignore[misc]
    """Sums the storages that ops create, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self.attended = 0  # all that attention kernels have returned
        self.largest: dict[Site, int] = {}  # the most that each site has allocated at once
        self._peaks: dict[Site, int] = {}
        self._known: set[int] = set()
        self._in_kernel = False

    def _count(self, storage: torch.UntypedStorage, inputs: set[int]) -> int:
        key = id(storage)
        if key in inputs or key in self._known:
            return 0
        self._known.add(key)
        self.live += storage.nbytes()
        weakref.finalize(storage, self._forget, key, storage.nbytes())
        return storage.nbytes()

    def _forget(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size

    def _note(self, op: str, allocated: int, scratch: int = 0) -> None:
        site = _site(op)
        self._peaks[site] = max(self._peaks.get(site, 0), self.live + scratch)
        self.largest[site] = max(self.largest.get(site, 0), allocated)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        inputs = {id(x.untyped_storage()) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)}
        allocated = sum(self._count(tensor.untyped_storage(), inputs) for tensor in _tensors(result))
        if allocated and not self._in_kernel:
            self._note(func.name(), allocated, _scratch(func.name(), args))
        if is_fused_attention(func):
            self.attended += sum(tensor.nbytes for tensor in _tensors(result))
        return result

    def take_peaks_by_site(self) -> dict[Site, int]:
        """The most that has lived at each site since the last call."""
        peaks = self._peaks
        self._peaks = {}
        return peaks

    def as_one_kernel(self, route: Callable[..., Any]) -> Callable[..., Any]:
        """`route`, counted as a kernel that needs memory for its results and none in between."""

        def counted(*args: Any) -> Any:
            was_in_kernel = self._in_kernel
            self._in_kernel = True
            result = route(*args)
            self._in_kernel = was_in_kernel
            if not was_in_kernel:
                self._note(route.__name__, 0)
            return result

        return counted
