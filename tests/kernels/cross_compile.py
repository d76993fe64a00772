"""Compile the Triton kernels for cards that are not here, and print what came out as JSON.

The launches are the real ones, so Triton's JIT specializes them as it would on the card.
Usage: python -m tests.kernels.cross_compile 80:bfloat16 90:float16
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from loratune.kernels import int8_triton, trials
from loratune.kernels.first_use import INT8_OPS


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "name": compiled.name,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]) + int(re.search(r"LOCAL:(\d+)", usage)[1]),
        "int8_mma": bool(re.search(r"mma\S*\.s32\.s8\.s8", compiled.asm["ptx"])),
    }


def build(arch, dtype, shapes):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: arch,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )
    built = {}

    def launch(kernel, programs, *args, **constants):
        compiled = kernel.warmup(*args, grid=(programs,), **constants, enable_fp_fusion=True)
        built[compiled.hash] = compiled

    int8_triton._launch = launch
    inputs = trials.Inputs(torch.device("cpu"), dtype)
    for shape in shapes:
        for name in INT8_OPS:
            for args in getattr(inputs, name)(*shape):
                getattr(int8_triton, name)(*args)
    return [describe(compiled) for compiled in built.values()]


if __name__ == "__main__":
    report = {}
    for target in sys.argv[1:]:
        arch, dtype, *odd = target.split(":")
        shapes = [(3, 75, 100)] if odd else [(tokens, 272, 320) for tokens in (131, 1, 16, 512)]
        report[target] = build(int(arch), getattr(torch, dtype), shapes)
    print(json.dumps(report))
