"""The stand-in itself: the other tests mean nothing unless it computes, counts and refuses as a card does."""

import pytest
import torch
import triton
import triton.language as tl
from standin import counts, product_flops, uncounted_kernels


def test_products_are_computed_and_counted():
    left = torch.randn(20, 32).bfloat16()
    right = torch.randn(32, 24).bfloat16()
    total = torch.ones(20, 24, device="cuda")
    flops = counts.flops
    torch.addmm(total, left.cuda(), right.cuda(), out_dtype=torch.float32, out=total)
    assert counts.flops - flops == 2 * 20 * 32 * 24
    torch.testing.assert_close(total.cpu(), 1 + left.float() @ right.float())


def test_an_op_that_torch_builds_at_its_first_call_runs():
    assert torch.tensor([3.0], device="cuda").exp2().item() == 8


def test_reading_a_value_is_a_wait_and_queueing_work_is_not():
    ones = torch.ones(8, device="cuda")
    waits = counts.waits
    total = (ones + ones).sum()
    assert counts.waits == waits
    assert total.item() == 16
    assert counts.waits == waits + 1


def test_draws_follow_the_cards_generator():
    generator = torch.Generator("cuda")

    def draw():
        return torch.empty(64, device="cuda").bernoulli_(0.5, generator=generator).tolist()

    generator.manual_seed(1)
    first = draw()
    assert draw() != first
    generator.manual_seed(1)
    assert draw() == first


def test_a_cards_tensor_prints_its_values():
    assert repr(torch.arange(2.0, device="cuda:1")) == "tensor([0., 1.]) on cuda:1"


def test_what_a_card_refuses_is_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(25 * 2**30, dtype=torch.uint8, device="cuda")


@triton.jit
def square(source, target, SIDE: tl.constexpr):
    places = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    matrix = tl.load(source + places)
    tl.store(target + places, tl.dot(matrix + matrix, matrix).to(tl.bfloat16))


def test_triton_kernels_compute_in_bf16_and_their_products_are_counted_or_reported(monkeypatch):
    matrix = torch.randint(-40, 40, (16, 16)).bfloat16()
    out = torch.empty_like(matrix, device="cuda")
    square[(1,)](matrix.cuda(), out, SIDE=16)
    assert out.cpu().equal((2 * matrix.float() @ matrix.float()).bfloat16())
    uncounted_kernels.remove(f"{__name__}.square")

    monkeypatch.setitem(product_flops, f"{__name__}.square", lambda arguments: 2 * arguments["SIDE"] ** 3)
    flops = counts.flops
    square[(1,)](matrix.cuda(), out, SIDE=16)
    assert counts.flops - flops == 2 * 16**3
    assert f"{__name__}.square" not in uncounted_kernels
