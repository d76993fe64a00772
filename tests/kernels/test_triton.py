"""The Triton kernels with no GPU: run in the interpreter, and compiled for each card. Each needs its own process."""

import json
import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227}  # the most that one program may have


def python(*args, **env):
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-m", *args], cwd=root, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_kernels_in_the_interpreter(tmp_path):
    arguments = "tests/kernels/interpreted.py", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"
    assert " passed" in python("pytest", *arguments, TRITON_INTERPRET="1")


def test_kernels_compile_for_each_card():
    # Every card in bf16. The other cases on sm89, which has the least shared memory, or on sm90's own instructions.
    targets = [f"{arch}:bfloat16" for arch in SHARED_KB] + ["89:float32", "89:bfloat16:odd", "90:float16"]
    report = json.loads(python("tests.kernels.cross_compile", *targets, TRITON_INTERPRET="0"))
    assert list(report) == targets
    for target, kernels in report.items():
        if not target.endswith("odd"):  # four token counts, with and without bias and LoRA, share these
            names = sorted(kernel["name"] for kernel in kernels)
            assert names == ["_backward", "_forward", "_quantize", "_quantize", "_transpose"], target
        for kernel in kernels:
            assert kernel["shared"] <= SHARED_KB[int(target[:2])] * 1024, (target, kernel)
            assert kernel["spilled"] == 0, (target, kernel)
            assert kernel["int8_mma"] == (kernel["name"] in ("_forward", "_backward")), (target, kernel)


def test_grouped_and_fp8_products_compile_once_for_every_token_count():
    fp8 = {"_quantize": 2, "_forward": 1, "_transpose": 1, "_backward": 1}
    grouped = {"_sort": 1, "_product": 4, "_outer_product": 2}
    targets = {
        "89:bfloat16:grouped": grouped,
        "90:float16:grouped": grouped,
        "89:bfloat16:fp8": fp8,
        "90:bfloat16:fp8": fp8,
        "89:bfloat16:packed:nf4": {"_packed_product": 2},
        "80:bfloat16:packed:mxfp4-g32": {"_packed_product": 2, "_unpack": 1, "_few_rows": 1},
    }
    report = json.loads(python("tests.kernels.cross_compile", *targets, TRITON_INTERPRET="0"))
    for target, expected in targets.items():
        assert Counter(kernel["name"] for kernel in report[target]) == expected
        for kernel in report[target]:
            assert kernel["shared"] <= SHARED_KB[int(target[:2])] * 1024, (target, kernel)
            assert kernel["spilled"] == 0, (target, kernel)
            assert kernel["fp8_mma"] == (kernel["name"] in ("_forward", "_backward")), (target, kernel)


def test_element_wise_kernels_compile_once_for_every_token_count():
    targets = "75:float16:elementwise", "89:bfloat16:elementwise"
    report = json.loads(python("tests.kernels.cross_compile", *targets, TRITON_INTERPRET="0"))
    # One for each activation, each direction of the rotation, and each kind of head.
    expected = {
        "_norm_forward": 1,
        "_norm_backward": 1,
        "_turn": 2,
        "_gate_forward": 3,
        "_gate_backward": 3,
        "_fold_tile": 2,
    }
    for target in targets:
        assert Counter(kernel["name"] for kernel in report[target]) == expected
        assert not [kernel for kernel in report[target] if kernel["spilled"]]
