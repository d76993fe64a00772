"""Each op's torch route against its reference, on each kind of machine."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from loratune.kernels.adapter_copies import AdapterCopies
from loratune.kernels.choosing.agreement import TOLERANCE, relative_error
from loratune.kernels.dropout import Dropout
from loratune.kernels.gate import ACTIVATIONS, gate_reference
from loratune.kernels.logprobs import LogitTransform, logprobs_reference, token_logprobs
from loratune.kernels.lora import project, project_reference
from loratune.kernels.matrices.formats import Format
from loratune.kernels.matrices.int8 import rotate
from loratune.kernels.matrices.matrix import DenseMatrix
from loratune.kernels.norm import rms_norm, rms_norm_reference
from loratune.kernels.rope import rope, rope_reference
from loratune.kernels.support import assuming, cpu_support
from tests.kernels.parity import assert_parity, frozen

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
# Rounding normal values to int8 with a scale a row costs about 0.7% for each operand; the gate compounds two.
INT8_TOLERANCE = 0.02


@dtypes
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm(dtype, offset):
    weight, x = torch.randn(37).to(dtype), torch.randn(2, 5, 37).to(dtype)
    assert_parity(lambda x: rms_norm(x, weight, 0.1, offset), lambda x: rms_norm_reference(x, weight, 0.1, offset), x)


@dtypes
def test_rope(dtype):
    cos, sin = torch.randn(2, 7, 1, 10).to(dtype)  # halves that differ catch a wrong transpose
    x = torch.randn(3, 7, 10).to(dtype).transpose(0, 1)
    assert_parity(lambda x: rope(x, cos, sin), lambda x: rope_reference(x, cos.float(), sin.float()), x)


@dtypes
@pytest.mark.parametrize("quantization", ["none", "int8", "nf4"])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 136, 128), (19, 75, 100), (131, 72, 64)])
def test_projections_that_share_an_input(machine, dtype, quantization, tokens, rows, columns):
    biases = [torch.randn(rows).to(dtype), None, None]
    bases = [frozen((torch.randn(rows, columns) / 8).to(dtype), quantization, bias) for bias in biases]
    weights = [base.matrix.tile(0, rows, torch.float32) for base in bases]

    def ours(x, a, b, c, d):
        return torch.cat(project(x, bases, [(a, b), None, (c, d)], 0.5), -1)

    def reference(x, a, b, c, d):
        own = zip(weights, [biases[0].float(), None, None], [(a, b), None, (c, d)], strict=True)
        return torch.cat([project_reference(x, *parts, 0.5) for parts in own], -1)

    factors = [torch.randn(shape) / 4 for shape in [(5, columns), (rows, 5)] * 2]
    x = torch.randn(1, tokens, columns).to(dtype)
    assert_parity(ours, reference, x, *factors, tolerance=INT8_TOLERANCE if quantization == "int8" else None)


@dtypes
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("adapted", [True, False])
def test_gated_projection(machine, dtype, activation, adapted):
    weight = torch.randn(70, 45).to(dtype)
    factors = [torch.randn(3, 45), torch.randn(70, 3)] if adapted else []
    assert_parity(
        lambda x, up, *ab: project(x, [frozen(weight)], [ab or None], 2.0, (up, activation))[0],
        lambda x, up, *ab: project_reference(gate_reference(x, up, activation), weight.float(), None, ab or None, 2.0),
        *torch.randn(2, 9, 45).to(dtype),
        *factors,
    )


@dtypes
@pytest.mark.parametrize("gated", [True, False])
def test_projections_with_dropout_have_a_mask_each(machine, dtype, gated):
    weights = torch.randn(3, 70, 45).to(dtype)
    dropouts = Dropout(0.3, seed=1), Dropout(0.3, seed=2)

    def ours(x, up, a, b, c, d):
        gate = (up, "silu") if gated else None
        outputs = project(x, [frozen(w) for w in weights], [(a, b), None, (c, d)], 2.0, gate, dropouts)
        return torch.cat([*outputs, up], -1)

    def reference(x, up, a, b, c, d):
        x = gate_reference(x, up, "silu") if gated else x
        first, second, third = (x @ weight.float().T for weight in weights)
        terms = [2.0 * dropout(x) @ a.T @ b.T for dropout, a, b in zip(dropouts, (a, c), (b, d), strict=True)]
        return torch.cat([first + terms[0], second, third + terms[1], up], -1)

    assert_parity(ours, reference, *torch.randn(2, 9, 45).to(dtype), *map(torch.randn, [(3, 45), (70, 3)] * 2))


def test_kept_copies_follow_the_adapters_and_gradients_add_up(machine):
    bases = [frozen(torch.randn(70, 45).bfloat16()) for _ in range(2)]
    factors = [(torch.randn(3, 45, requires_grad=True), torch.randn(70, 3, requires_grad=True)) for _ in bases]
    leaves = [factor for pair in factors for factor in pair]
    x, copies = torch.randn(9, 45).bfloat16(), AdapterCopies()
    for _ in range(2):
        expected = torch.autograd.grad(torch.cat(project(x, bases, factors)).square().sum(), leaves)
        copies.refresh()
        for leaf in leaves:
            leaf.grad = torch.ones_like(leaf)
        torch.cat(project(x, bases, factors, copies=copies)).square().sum().backward()
        for leaf, gradient in zip(leaves, expected, strict=True):
            assert torch.equal(leaf.grad, gradient + 1)
            leaf.data += 1


@dtypes
@pytest.mark.parametrize(("rows", "columns"), [(144, 128), (75, 100)])
def test_fp8_is_the_float_product_of_rounded_factors(machine, dtype, rows, columns):
    def rounded(x):
        scales = x.float().abs().amax(1, keepdim=True) / 448
        return (x / scales).to(torch.float8_e4m3fn).float() * scales

    weights = (torch.randn(2, rows, columns) * torch.rand(rows, 1)).to(dtype)
    bias = torch.randn(rows).to(dtype)
    x = torch.randn(19, columns).to(dtype).requires_grad_()
    grads = torch.randn(2, 19, rows).to(dtype)
    outputs = project(x, [frozen(weight, "fp8", bias) for weight in weights], [None, None])
    (grad_x,) = torch.autograd.grad(outputs, x, list(grads))

    expected_grad = 0
    for weight, out, grad in zip(weights, outputs, grads, strict=True):
        assert relative_error(out, rounded(x.detach()) @ rounded(weight).T + bias) <= TOLERANCE[dtype]
        scales = weight.float().abs().amax(1) / 448
        expected_grad += rounded(grad * scales) / scales @ rounded(weight)
    assert relative_error(grad_x, expected_grad) <= TOLERANCE[dtype]


def test_fp8_is_as_exact_beside_an_outlier(machine):
    x, weight = torch.randn(40, 256), torch.randn(64, 256)
    x[:, 7] *= 100
    weight[:, 7] /= 100
    assert relative_error(project(x, [frozen(weight, "fp8")], [None])[0], x @ weight.T) < 0.04  # 2.7% a factor


@pytest.mark.parametrize("quantization", ["none", "int8", "fp8", "nf4"])
def test_a_projection_of_no_tokens(machine, quantization):
    x, a, b = (torch.randn(shape, requires_grad=True) for shape in [(0, 64), (2, 64), (72, 2)])
    out = project(x, [frozen(torch.randn(72, 64), quantization)], [(a, b)])[0]
    out.sum().backward()
    assert out.shape == (0, 72) and x.grad.shape == x.shape and not a.grad.any() and not b.grad.any()


@pytest.mark.parametrize(
    ("quantization", "error"), [("none", 0), ("int8", 0.01), ("fp8", 0.03), ("nf4", 0.11), ("fp4", 0.14)]
)
def test_formats_give_back_their_weights_whole_or_sliced(quantization, error):
    weight = torch.randn(131, 100)
    matrix = frozen(weight, quantization).matrix
    whole = matrix.tile(0, 131, torch.float32)
    assert relative_error(whole, weight) <= error
    torch.testing.assert_close(matrix.slice(3, 90).slice(2, 50).tile(7, 20, torch.float32), whole[12:25])


def test_quantized_formats_are_small():
    sizes = [Format(name, 1024, 1024, torch.bfloat16).nbytes / 2**20 for name in ("none", "int8", "fp8", "nf4")]
    assert sizes == pytest.approx([2, 1, 1, 0.5625], rel=0.01)


def test_rotation_is_its_own_inverse_and_tames_outliers(machine):
    x, weight = torch.randn(40, 256), torch.randn(64, 256)
    x[:, 7] *= 100
    weight[:, 7] /= 100
    torch.testing.assert_close(rotate(rotate(x)), x, atol=1e-4, rtol=1e-4)
    scales = x.abs().amax(1, keepdim=True) / 127
    unrotated = relative_error((x / scales).round() * scales @ weight.T, x @ weight.T)
    assert relative_error(project(x, [frozen(weight, "int8")], [None])[0], x @ weight.T) < unrotated / 2


@dtypes
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5), LogitTransform(2.0, 3.0)], ids=str)
@pytest.mark.parametrize("biased", [True, False])
def test_logprobs(machine, dtype, transform, biased):
    weight, bias = (torch.randn(601, 24) / 4).to(dtype), torch.randn(601).to(dtype) if biased else None
    targets = torch.tensor([0, 255, 256, 600, 77, 77, 512])  # on the edges of the tiles

    def reference(hidden):
        return logprobs_reference(
            transform(F.linear(hidden, weight.float(), bias.float() if biased else None)), targets
        )

    head = frozen(weight, bias=bias)
    assert_parity(lambda x: token_logprobs(x, targets, head, transform), reference, torch.randn(7, 24).to(dtype))


def test_a_confident_token_keeps_its_small_gradient(machine):
    weight, targets = F.normalize(torch.randn(300, 64)), torch.tensor([4, 299])
    assert_parity(
        lambda x: token_logprobs(x, targets, frozen(weight), LogitTransform()),
        lambda x: -F.cross_entropy(x.double() @ weight.double().T, targets, reduction="none"),
        weight[targets] * 25,
    )


@pytest.mark.parametrize("threads", [2, 4, 5])  # they divide every tile, some, and none
@pytest.mark.parametrize("adapted", [False, True])
def test_few_rows_are_dealt_out_to_a_cpus_threads(threads, adapted, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    weight, bias, x = torch.randn(150, 24).bfloat16(), torch.randn(150), torch.randn(7, 24)
    low_rank = (torch.randn(7, 4), torch.randn(4, 150)) if adapted else None
    with assuming(replace(cpu_support(), tile_elements=64 * 24)):  # tiles of 64, 64 and 22 rows
        out = DenseMatrix(150, 24, weight).product(x, bias, low_rank)
    expected = F.linear(x, weight.float(), bias) + (torch.mm(*low_rank) if adapted else 0)
    torch.testing.assert_close(out, expected)
