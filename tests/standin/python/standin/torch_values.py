"""Gives stand-in cards real values: each op runs torch's CUDA code for its checks and allocations, then the CPU's."""

import ctypes
import threading
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from standin.counters import driver
from standin.cpu_ops import cpu_result
from standin.host_view import on_host

# These compute nothing, or need only a copy, which the driver makes.
NO_VALUES = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "record_stream",
    "is_pinned",
    "resize_storage_bytes_",
    "_has_compatible_shallow_copy_type",
    "_local_scalar_dense",
    "_unsafe_view",
}

_default_generator_lock = threading.Lock()  # each card's backward has a thread of its own


def compute_torch_ops():
    """From now on, in this thread and in the backward passes that it starts."""
    ctypes.c_int.in_dll(driver, "standin_computing").value = 1
    Values().__enter__()
    _print_from_the_host()


def _print_from_the_host():
    """torch prints with dispatch modes off. It would then size a tensor by a count that no kernel has written."""
    text_of = torch.Tensor.__repr__

    def text(tensor, **options):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cuda:
            return text_of(tensor, **options)
        return f"{text_of(on_host(tensor))} on {tensor.device}"

    torch.Tensor.__repr__ = text


class Values(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        subclasses = {kind.__name__ for kind in types}
        if "DTensor" in subclasses:
            return NotImplemented  # it comes back with its local shard
        if "FakeTensor" in subclasses or needs_no_values(op):
            return op(*args, **kwargs)
        card = _card_among([*args, *kwargs.values()])
        if card is None:
            return op(*args, **kwargs)
        if op.namespace == "fsdp":  # Python functions over other ops
            with self:
                return op._op_dk(torch._C.DispatchKey.CUDA, *args, **kwargs)
        if _size_depends_on_values(op, args):
            return _on_cpu_alone(op, args, kwargs, card)
        return _on_card_then_cpu(op, args, kwargs, card)


@cache
def needs_no_values(op):
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return is_view or op.overloadpacket.__name__ in NO_VALUES or "c10d" in op.namespace


def _leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _card_among(arguments):
    for argument in _leaves(arguments):
        device = argument.device if isinstance(argument, torch.Tensor) else argument
        if isinstance(device, torch.device) and device.type == "cuda":
            return device
    return None


def _size_depends_on_values(op, args):
    if "index" in op.__name__ and any(getattr(index, "dtype", None) == torch.bool for index in _leaves(args[1:2])):
        return True
    return torch.Tag.dynamic_output_shape in op.tags and op != torch.ops.aten.index.Tensor


def _on_cpu_alone(op, args, kwargs, card):
    result = op(*on_host(args), **on_host(kwargs))
    if op._schema.is_mutable:
        return args[0]
    return tree_map(lambda tensor: tensor.to(card), result)


def _on_card_then_cpu(op, args, kwargs, card):
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with _seeded_like(kwargs.get("generator"), card) if is_random else nullcontext():
        with _muted():
            result = op(*args, **kwargs)
        values = cpu_result(op, on_host(args), on_host(kwargs))
    if not isinstance(result, torch.Tensor | tuple | list):
        return values
    # Attention's further results, such as its softmax statistics, get no values.
    for tensor, value in zip(_leaves(result), _leaves(values), strict=False):
        if isinstance(tensor, torch.Tensor) and tensor.numel() and value is not None:
            written_in_place = tensor.data_ptr() == value.data_ptr()
            if not written_in_place:
                on_host(tensor).copy_(value.reshape(tensor.shape))
    return result


@contextmanager
def _seeded_like(generator, card):
    """The CPU's draws follow the card's generator, so that the same seed and offset give the same values."""
    if generator is None:
        torch.cuda.init()
        index = torch.cuda.current_device() if card.index is None else card.index
        generator = torch.cuda.default_generators[index]
    with _default_generator_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**32)
        yield


@contextmanager
def _muted():
    """Keeps the copies and fills in torch's CUDA code from spoiling an input that the CPU has yet to read."""
    flag = ctypes.c_int.in_dll(driver, "standin_muted")  # thread-local
    before = flag.value
    flag.value = 1
    try:
        yield
    finally:
        flag.value = before
