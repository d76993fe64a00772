"""Spares Triton's interpreter the work that changes no result, which is most of its time."""

from dataclasses import replace

import triton.language as tl
from triton.language import core
from triton.runtime import interpreter


def quicken_interpreter():
    _patch_language_once_a_launch()

    # It works out whether each integer operation overflows, and reads the answer only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _patch_language_once_a_launch():
    """The interpreter would patch `tl` anew whenever a kernel calls a function."""
    patch = interpreter._patch_lang

    def sees_both_modules():
        return tl, core

    def call_from_kernel(function, *args, **kwargs):
        return function.rewrite()(*args, **kwargs)

    interpreter._patch_lang = lambda function: patch(sees_both_modules)
    interpreter.InterpretedFunction.__call__ = call_from_kernel
