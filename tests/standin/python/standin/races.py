"""Finds missing waits between streams. Work here happens in order, so the values never show one.

Each stream has a vector clock, which events and the host's waits carry to other streams. Two ops race if they touch
the same bytes, one of them writes, and the later one's clock has not reached the earlier. Bytes are told apart by
address, so memory that the allocator hands out again too soon is a race too. torch's own sanitizer misses that, and
views at an offset.
"""

import ctypes
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from standin.counters import driver
from standin.torch_values import needs_no_values


class Access(NamedTuple):
    op: str
    time: int  # on its stream's own clock
    start: int
    stop: int
    writes: bool

    def conflicts_with(self, other):
        return (self.writes or other.writes) and self.start < other.stop and other.start < self.stop


def _bytes_of(tensor):
    """The first address, and the one after the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class Call(ctypes.Structure):
    """As in driver/streams.c. Every card's default stream has the same handle."""

    _fields_ = [("kind", ctypes.c_int), ("card", ctypes.c_int), ("stream", ctypes.c_size_t), ("event", ctypes.c_size_t)]


RECORD, STREAM_WAITS, HOST_WAITS_FOR_EVENT, HOST_WAITS_FOR_STREAM, HOST_WAITS_FOR_CARD = range(5)
_ring = (Call * 4096).in_dll(driver, "standin_calls")
_call_count = ctypes.c_int64.in_dll(driver, "standin_call_count")


class Order:
    """What each stream knows to have ended. A clock is a Counter by stream, so `|` takes the later of two."""

    def __init__(self):
        self.races = []
        self.lock = threading.RLock()
        self._calls_read = _call_count.value
        self._clocks = defaultdict(Counter)
        self._events = defaultdict(Counter)
        self._host = Counter()
        self._accesses = defaultdict(list)  # by stream

    def _follow(self, call):
        stream = call.card, call.stream
        if call.kind == RECORD:
            self._events[call.event] = self._clocks[stream] | self._host
        elif call.kind == STREAM_WAITS:
            self._clocks[stream] |= self._events[call.event]
        elif call.kind == HOST_WAITS_FOR_EVENT:
            self._host |= self._events[call.event]
        elif call.kind == HOST_WAITS_FOR_STREAM:
            self._host |= self._clocks[stream]
        else:
            for (card, _), clock in self._clocks.items():
                if card == call.card:
                    self._host |= clock

    def catch_up(self):
        """Follow the driver's calls since the last look."""
        count = _call_count.value
        assert count - self._calls_read <= len(_ring)
        for number in range(self._calls_read, count):
            self._follow(_ring[number % len(_ring)])
        self._calls_read = count

    def begin(self, stream):
        """Queue an op, and return its time."""
        self.catch_up()
        self._clocks[stream] |= self._host
        self._clocks[stream][stream] += 1
        return self._clocks[stream][stream]

    def touch(self, stream, access):
        for other, earlier_accesses in self._accesses.items():
            for earlier in reversed(earlier_accesses):
                if earlier.time <= self._clocks[stream][other]:
                    break
                if access.conflicts_with(earlier):
                    self.races.append(f"{access.op} on {stream} does not wait for {earlier.op} on {other}")
        self._accesses[stream].append(access)

    def forget(self, tensor):
        whole = Access("", 0, *_bytes_of(tensor), writes=True)
        for accesses in self._accesses.values():
            accesses[:] = [access for access in accesses if not access.conflicts_with(whole)]


def _tensors(value):
    """Those that a stream can reach on its own. Unpinned host memory is copied before the call returns."""
    tensors = [leaf for leaf in tree_leaves(value) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]
    return [tensor for tensor in tensors if tensor.numel() and (tensor.is_cuda or tensor.is_pinned())]


def _read_and_written(op, args, kwargs):
    arguments = op._schema.arguments
    values = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written_names = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    written = [values.pop(name, None) for name in written_names]
    return _tensors(values), _tensors(written)


class Watch(TorchDispatchMode):
    def __init__(self, order):
        super().__init__()
        self._order = order

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self._order.lock:
            if not needs_no_values(op):
                return self._run_and_check(op, args, kwargs)
            result = op(*args, **kwargs)
            if kwargs.get("pin_memory"):  # torch hands out pinned memory again only once its copies have ended
                self._order.forget(result)
            return result

    def _run_and_check(self, op, args, kwargs):
        read, written = _read_and_written(op, args, kwargs)
        # A copy between cards runs on its source's stream.
        devices = [tensor.device for tensor in read + written] + [kwargs.get("device")]
        card = next((device for device in devices if device and device.type == "cuda"), None)
        if card is None:
            return op(*args, **kwargs)

        current = torch.cuda.current_stream(card)
        stream = current.device_index, current.cuda_stream
        time = self._order.begin(stream)
        result = op(*args, **kwargs)
        self._order.catch_up()  # a copy between cards waits for the other card itself
        for tensors, writes in ((read, False), (written + _tensors(result), True)):
            for tensor in tensors:
                self._order.touch(stream, Access(str(op), time, *_bytes_of(tensor), writes))
        return result


@contextmanager
def finding_races():
    """Gives a list that grows by a line for each race among torch's ops in this block, in any of its threads."""
    order = Order()
    run = threading.Thread.run

    def run_watched(thread):
        with Watch(order):
            run(thread)

    with patch.object(threading.Thread, "run", run_watched), Watch(order):
        yield order.races
