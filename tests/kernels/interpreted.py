"""The Triton kernels in Triton's interpreter. It must be on before Triton is imported, so test_triton.py runs this."""

from functools import partial

import pytest
import torch

from loratune.kernels.choosing import choice, trials
from loratune.kernels.choosing.agreement import as_tuple, disagreement, relative_error
from loratune.kernels.choosing.catalog import FP8_PRODUCTS, INT8_OPS, KERNELS, kernels_for
from loratune.kernels.choosing.first_use import check_kernels
from loratune.kernels.cuda import int8 as int8_triton
from loratune.kernels.logprobs import LogitTransform, logprobs_reference, token_logprobs
from loratune.kernels.lora import project, project_reference
from loratune.kernels.support import Support, assuming
from tests.kernels.parity import assert_parity, frozen
from tests.standin.python.quick_interpreter import quicken_interpreter

quicken_interpreter()

CPU = torch.device("cpu")
IN_TRITON = [kernel.name for kernel in kernels_for("int8") if kernel.maker == "Triton"]


def assert_matches(name, args):
    expected = KERNELS[name].torch_route()(*trials.copied(args, CPU, widen=True))
    actual = KERNELS[name].device_code()(*args)
    assert disagreement(actual, expected) is None
    return as_tuple(actual), as_tuple(expected)


@pytest.mark.parametrize("name", IN_TRITON)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((0, 80, 64), torch.bfloat16),
        ((1, 1, 1), torch.float16),
        ((5, 75, 100), torch.float32),
        ((9, 272, 320), torch.float16),
        ((67, 129, 65), torch.bfloat16),
    ],
    ids=str,
)
def test_kernel_matches_its_reference(name, shape, dtype):
    for args in getattr(trials.Inputs(CPU, dtype), name)(*shape):
        actual, expected = assert_matches(name, args)
        if name.startswith("quantize"):
            assert ((actual[0].int() - expected[0]).abs() <= 1).all() and not actual[0][1::50].any()


@pytest.mark.parametrize("quantization", ["nf4", "fp4", "e4m3", "e4m3-g40", "mxfp4-g32", "nvfp4-g16", "int4-g128"])
def test_low_bit_weights_are_unpacked_exactly_and_in_products(quantization):
    inputs = trials.Inputs(CPU, torch.float16, quantization)
    for args in inputs.packed_product(9, 70, 150):
        assert_matches("packed_product", args)
    if quantization not in ("nf4", "fp4"):
        assert_matches("few_row_product", *inputs.few_row_product(33, 37, 150))
        ((codes, matrix, _),) = inputs.unpack(0, 19, 300)
        actual, expected = assert_matches("unpack", (codes, matrix, torch.float32))
        assert torch.equal(actual[0], expected[0])


@pytest.mark.parametrize("name", ["quantize_fp8", *FP8_PRODUCTS])
@pytest.mark.parametrize("shape", [(0, 80, 64), (5, 75, 100), (9, 272, 320)], ids=str)
def test_fp8_kernels_match_their_references(name, shape):
    for args in getattr(trials.Inputs(CPU, torch.float16), name)(*shape):
        assert_matches(name, args)


def test_every_fp16_value_rounds_to_torchs_fp8_code_and_an_overflow_shows():
    values = torch.arange(2**16).to(torch.int16).view(torch.float16)
    x = values[values.abs() <= 448][None]
    actual, expected = assert_matches("quantize_fp8", (x, None))
    assert torch.equal(actual[0].view(torch.uint8), expected[0].view(torch.uint8))
    _, scales = KERNELS["quantize_fp8"].device_code()(torch.tensor([[1, torch.nan], [1, 2], [torch.inf, 0]]), None)
    assert scales.isfinite().tolist() == [False, True, False]


def test_sorting_takes_several_blocks_and_choices_of_no_group():
    assert_matches("sort_into_groups", (torch.randint(4, (600, 4)), 3))


@pytest.mark.parametrize("name", ["scaled_product", "scaled_transposed_product"])
def test_products_cover_more_than_one_band_of_tiles(name):
    assert_matches(name, getattr(trials.Inputs(CPU, torch.float16), name)(1030, 272, 272)[1])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_reaches_the_output(bad):
    x = torch.randn(3, 64).half()
    x[1, 3] = bad
    for codes, scales in int8_triton.quantize_rotated(x), int8_triton.quantize_scaled(x, torch.ones(64)):
        out = int8_triton.scaled_transposed_product(codes, scales, torch.ones(64, 64, dtype=torch.int8), None)
        assert out.isfinite().any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_reaches_the_softmax(bad):
    raw, targets, top, transform = trials.Inputs(CPU, torch.float16).fold_tile(3, 40, 1)[0]
    raw[1, 7], targets[1] = bad, 0
    _, total, _ = KERNELS["fold_tile"].device_code()(raw, targets, top, transform)
    assert total.isfinite().flatten().tolist() == [True, False, True]


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(2.0, 3.0)], ids=str)
def test_log_probabilities_through_the_kernel(transform):
    choice.kernels["fold_tile", CPU] = KERNELS["fold_tile"].device_code()
    weight, targets = torch.randn(513, 24) / 4, torch.tensor([0, 255, 256, 512])  # the last tile is a target alone
    with assuming(Support(bf16=False, fp16=False, int8=False, tile_elements=2**10)):
        assert_parity(
            lambda x: token_logprobs(x, targets, frozen(weight), transform),
            lambda x: logprobs_reference(transform(x @ weight.T), targets),
            torch.randn(4, 24),
        )


def spread(x, path):
    """The same values, with the last row past element 2^31 of a sparse file."""
    stride = 2**31 // (len(x) - 2) // 16 * 16
    memory = torch.from_file(str(path), shared=True, size=stride * len(x), dtype=x.dtype)
    path.unlink()
    return memory.as_strided(x.shape, (stride, 1)).copy_(x)


def test_offsets_past_2_to_the_31(tmp_path):
    inputs, path = trials.Inputs(CPU, torch.float16), tmp_path / "sparse"
    assert_matches("quantize_rotated", (spread(inputs.floats(6, 64), path),))
    assert_matches("norm_forward", (spread(inputs.floats(6, 64), path), inputs.floats(64), 1e-5))
    raw, *rest = inputs.fold_tile(6, 64, 64)[0]
    assert_matches("fold_tile", (spread(raw, path), *rest))
    codes, scales, weight, weight_scales, _, (low, up), dtype = inputs.scaled_product(6, 16, 64)[0]
    weight = spread(weight, path)
    assert_matches("scaled_product", (codes, scales, weight, weight_scales, None, (spread(low, path), up), dtype))
    assert_matches("scaled_transposed_product", (inputs.codes(6, 16), scales, weight, spread(torch.ones(6, 64), path)))


def test_the_first_use_check_passes_them():
    verdicts = check_kernels(CPU, torch.bfloat16, "int8")
    assert all(verdicts[name] == "Triton, interpreted" for name in IN_TRITON)
    assert choice.kernels == {(name, CPU): KERNELS[name].device_code() for name in IN_TRITON}


def training_step(int8_weights):
    """A small Llama's loss before and after one step on LoRA factors in every projection, and the step's gradient."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 100, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, initializer_range=0.1, **sizes)).requires_grad_(False)
    model.model.embed_tokens.weight[:, 3] *= 20  # an outlier channel
    factors = []
    for linear in model.model.layers.modules():
        if isinstance(linear, torch.nn.Linear):
            shapes = (4, linear.in_features), (linear.out_features, 4)
            pair = tuple((torch.randn(shape) / 20).requires_grad_() for shape in shapes)
            factors += pair
            if int8_weights:
                base = frozen(linear.weight, "int8")
                linear.forward = lambda x, base=base, pair=pair: project(x, [base], [pair])[0]
            else:
                linear.forward = partial(project_reference, weight=linear.weight, bias=None, factors=pair, scale=1.0)
    ids = torch.randint(50, (1, 5))
    loss = model(ids, labels=ids).loss
    loss.backward()
    torch.optim.SGD(factors, 0.05).step()
    return loss.item(), model(ids, labels=ids).loss.item(), torch.cat([factor.grad.flatten() for factor in factors])


def test_a_whole_training_step_runs_through_them():
    exact, by_torch, used = training_step(False), training_step(True), set()

    def through_triton(name, *args):
        used.add(name)
        return getattr(int8_triton, name)(*args)

    choice.kernels.update({(name, CPU): partial(through_triton, name) for name in INT8_OPS})
    before, after, gradient = training_step(True)
    assert used == set(INT8_OPS) and after < before
    assert (before, after) == pytest.approx(by_torch[:2], rel=1e-4) and relative_error(gradient, by_torch[2]) < 1e-3
    assert torch.cosine_similarity(gradient, exact[2], 0) > 0.995
