"""Where FP8's error comes from: plain PEFT with some factors rounded, on check_accuracy.py's model and rows.

python scripts/simulate_fp8.py gsm8k.jsonl [--outliers] [--cases everything weights]
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from check_accuracy import model_adapter_and_rows
from torch import Tensor

from loratune.kernels.matrices.int8 import rotate

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests import reference

Rounding = Callable[[Tensor], Tensor]


def exact(x: Tensor) -> Tensor:
    return x


def in_fp8(x: Tensor) -> Tensor:
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def in_fp8_blocks(x: Tensor) -> Tensor:
    return in_fp8(x.unflatten(-1, (-1, 64))).flatten(-2)


def in_rotated_fp8(x: Tensor) -> Tensor:
    return rotate(in_fp8(rotate(x)))


def in_rotated_int8(x: Tensor) -> Tensor:
    rotated = rotate(x)
    scales = rotated.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return rotate((rotated / scales).round() * scales)


class Case(NamedTuple):
    weights: Rounding = exact
    inputs: Rounding = exact
    gradients: Rounding = exact
    weights_in_backward: Rounding = exact  # after `weights`
    modules: str = "proj"  # a part of the names of those that are rounded


CASES = {
    "everything": Case(in_fp8, in_fp8, in_fp8),
    "weights": Case(weights=in_fp8),
    "inputs": Case(inputs=in_fp8),
    "gradients": Case(gradients=in_fp8),
    "rotated": Case(in_rotated_fp8, in_rotated_fp8, in_fp8),
    "blocks": Case(in_fp8_blocks, in_fp8_blocks, in_fp8_blocks),
    "mlps": Case(in_fp8, in_fp8, in_fp8, modules="mlp"),
    "int8-forward": Case(in_rotated_int8, in_rotated_int8, in_fp8, in_rotated_fp8),
}


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, weight: Tensor, case: Case) -> Tensor:
        ctx.weight = weight
        ctx.case = case
        return F.linear(case.inputs(x[0]), weight)[None]

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.case.gradients(grad) @ ctx.case.weights_in_backward(ctx.weight), None, None


def rounded_product(weight: Tensor, case: Case, x: Tensor) -> Tensor:
    return RoundedProduct.apply(x, weight, case)


def rounded_model(folder: str, case: Case) -> torch.nn.Module:
    model = reference.plain_model(folder).requires_grad_(False)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and case.modules in name:
            module.forward = partial(rounded_product, case.weights(module.weight), case)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--outliers", action="store_true", help="plant outlier channels first")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, adapter, rows = model_adapter_and_rows(arguments.gsm8k, arguments.outliers, scratch)
        expected = reference.peft_step(model, adapter, rows)
        for name in arguments.cases:
            simulated = reference.peft_step(rounded_model(model, CASES[name]), adapter, rows)
            print(json.dumps({"case": name, "cosine": reference.cosine(simulated, expected)}), flush=True)
