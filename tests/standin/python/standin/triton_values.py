"""Gives Triton kernels real values: each is compiled and launched for the card, and then run by the interpreter."""

import threading
from functools import cache

import numpy as np
import triton.language as tl
from quick_interpreter import quicken_interpreter
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

_language_lock = threading.Lock()  # the interpreter patches `tl` for the whole process while it runs


def interpret_triton():
    launch = JITFunction.run

    def launch_and_interpret(kernel, *args, grid, warmup, **kwargs):
        # Late, since Triton may be imported before torch or in the middle of it.
        from torch.utils._python_dispatch import _disable_current_modes

        from standin.host_view import on_host

        with _language_lock:
            compiled = launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            with _disable_current_modes(), np.errstate(all="ignore"):
                _interpreted(kernel.fn).run(*on_host(args), grid=grid, warmup=warmup, **on_host(kwargs))
        return compiled

    def call_from_kernel(function, *args, **kwargs):
        return _interpreted(function.fn)(*args, **kwargs)

    JITFunction.run = launch_and_interpret
    JITFunction.__call__ = call_from_kernel
    quicken_interpreter()
    _teach_bf16()


@cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _widened(handle):
    if handle.dtype.scalar == tl.float8e4nv:
        return TensorHandle(
            interpreter._convert_float(handle.data, tl.float8e4nv, tl.float32, None).view("f"), tl.float32
        )
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded_to_bf16(values):
    """To the nearest, with ties to even, as a card rounds."""
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _teach_bf16():
    """The interpreter holds bf16 as integers: it would add them as such, and truncate where a card rounds."""
    cast = InterpreterBuilder.cast_impl
    binary_op = InterpreterBuilder.binary_op

    def cast_with_bf16(builder, source, dtype):
        if dtype.scalar == tl.bfloat16:
            return _rounded_to_bf16(_widened(source).data)
        return cast(builder, _widened(source), dtype)

    def binary_op_with_bf16(builder, left, right, op):
        result = binary_op(builder, _widened(left), _widened(right), op)
        if left.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32:
            return _rounded_to_bf16(result.data)
        return result

    def dot(builder, left, right, total, *precision):
        # float64 holds sums of int8 products exactly, and numpy is slow at integer matrices.
        product = _widened(left).data.astype(np.float64) @ _widened(right).data.astype(np.float64)
        return TensorHandle(product.astype(total.data.dtype) + total.data, total.dtype.scalar)

    InterpreterBuilder.cast_impl = cast_with_bf16
    InterpreterBuilder.binary_op = binary_op_with_bf16
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.get_bf16 = lambda builder, value: _rounded_to_bf16(np.array([value]))
