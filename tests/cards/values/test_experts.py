"""The grouped products on a card."""

import pytest

from tests import reference
from tests.cards.expectations import TOLERANCES, kernels_launched


@pytest.mark.parametrize(
    ("dtype", "quantization"), [("fp32", "none"), ("bf16", "none"), ("bf16", "int8"), ("bf16", "fp8")]
)
def test_adapted_experts_match_peft(tmp_path, dtype, quantization):
    # Every token meets both experts, so that rounding cannot change its choice.
    sizes = {"num_hidden_layers": 1, "num_local_experts": 2, "num_experts_per_tok": 2}
    model = reference.tiny_model(tmp_path / "model", "mixtral", **sizes)
    adapter = reference.moved_adapter(tmp_path / "adapter", model)
    rows = reference.token_rows([9, 5])
    expected = reference.peft_step(model, adapter, rows)
    with kernels_launched() as kernels:
        ours = reference.our_step(
            model, adapter, rows, tmp_path / "out", dtype=dtype, quantization=quantization, devices=1
        )
    if quantization == "none":
        reference.assert_same_step(ours, expected, TOLERANCES[dtype])
    assert reference.cosine(ours, expected) > (0.97 if quantization == "fp8" else 0.99)
    assert ({"grouped._sort", "grouped._product", "grouped._outer_product"} <= kernels) == (dtype == "bf16")
