"""Published low-bit formats, and FP8 products, on a card."""

import pytest
import torch

from loratune.kernels.choosing import trials
from loratune.kernels.choosing.agreement import disagreement
from loratune.kernels.choosing.catalog import FP8_PRODUCTS, KERNELS
from loratune.kernels.matrices.formats import Format
from tests import reference
from tests.cards.expectations import TOLERANCES, kernels_launched
from tests.weights.makers import MAKERS, publish


@pytest.mark.parametrize("name", ["e4m3-g40", "mxfp4-g32", "nvfp4-g16", "int4-g32", "int4_act_order-g32"])
def test_a_tile_is_what_the_cpu_unpacks(name):
    stored_as = Format(name, 24, 64, torch.bfloat16)
    raw = torch.randint(40, 64, (stored_as.nbytes,), dtype=torch.uint8)  # finite, as any kind of scale
    on_cpu = stored_as.view(raw)
    on_cpu.codes.random_(0, 127).add_(128 * torch.randint(2, on_cpu.codes.shape, dtype=torch.uint8))
    if name == "int4_act_order-g32":
        on_cpu.column_groups.random_(0, 2)
    tile = stored_as.view(raw.cuda()).tile(3, 20, torch.bfloat16)
    assert tile.is_cuda and tile.any()
    assert torch.equal(tile.cpu(), on_cpu.tile(3, 20, torch.bfloat16))


def test_a_step_of_gpt_oss_in_mxfp4(tmp_path):
    sizes = dict(num_hidden_layers=2, intermediate_size=32, num_local_experts=2, num_experts_per_tok=2, head_dim=16)
    model = reference.tiny_model(tmp_path / "model", "gpt_oss", **sizes)
    packed, floats = publish(model, MAKERS["mxfp4"], tmp_path)
    rows = reference.token_rows([9, 4])
    adapter = reference.moved_adapter(tmp_path / "adapter", floats, target_modules=["q_proj", "v_proj"])
    expected = reference.peft_step(floats, adapter, rows)
    for dtype in ("fp32", "bf16"):
        with kernels_launched() as kernels:
            ours = reference.our_step(packed, adapter, rows, tmp_path / dtype, devices=1, dtype=dtype)
        reference.assert_same_step(ours, expected, TOLERANCES[dtype])
    assert "grouped._packed_product" in kernels


@pytest.mark.parametrize("name", FP8_PRODUCTS)
def test_fp8_products_by_triton_and_by_torch_equal_the_cpus_floats(name):
    kernel = KERNELS[name]
    card = torch.device("cuda:0")
    args = getattr(trials.Inputs(card, torch.bfloat16), name)(19, 48, 80)[1]
    expected = kernel.torch_route()(*trials.copied(args, torch.device("cpu"), widen=True))
    for route in (kernel.device_code(), kernel.torch_route()):
        assert disagreement(route(*trials.copied(args, card)).cpu(), expected) is None
