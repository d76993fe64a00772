"""Compile the Triton kernels for cards that are not here, and print what came out as JSON.

The launches are the real ones, so Triton's JIT specializes them as it would on the card.
Usage: python -m tests.kernels.cross_compile 80:bfloat16 90:float16:odd 75:float16:elementwise 89:bfloat16:packed:nf4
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

from loratune.kernels.choosing import trials
from loratune.kernels.choosing.catalog import FP8_PRODUCTS, GROUPED_OPS, INT8_OPS, KERNELS, kernels_for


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
        "fp8_mma": bool(re.search(r"mma\S*\.f32\.e4m3\.e4m3", compiled.asm["ptx"])),
    }


def build(arch, dtype, shapes, names, quantization):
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

    inputs = trials.Inputs(torch.device("cpu"), dtype, quantization)
    for name in names:
        code = KERNELS[name].device_code()
        sys.modules[code.__module__].launch = launch
        for shape in shapes:
            for args in getattr(inputs, name)(*shape):
                code(*args)
    return [describe(compiled) for compiled in built.values()]


if __name__ == "__main__":
    report = {}
    for target in sys.argv[1:]:
        arch, dtype, *kind = target.split(":")
        names = INT8_OPS
        quantization = "int8"
        shapes = [(tokens, 272, 320) for tokens in (131, 1, 16, 512)]
        if kind == ["grouped"]:
            names = GROUPED_OPS
        if kind[:1] == ["packed"]:
            quantization = kind[1]
            names = [kernel.name for kernel in kernels_for(quantization) if kernel.formats]
        if kind == ["fp8"]:
            names = ("quantize_fp8", *FP8_PRODUCTS)
        if kind == ["odd"]:
            shapes = [(3, 75, 100)]
        if kind == ["elementwise"]:  # at a 70B model's width, where a norm holds the most in registers
            in_triton = [kernel.name for kernel in kernels_for("none") if kernel.maker == "Triton"]
            names = [name for name in in_triton if name not in GROUPED_OPS]
            shapes = [(tokens, 1024, 8192) for tokens in (131, 1, 16)]
        report[target] = build(int(arch), getattr(torch, dtype), shapes, names, quantization)
    print(json.dumps(report))
