import pytest
import torch

from loratune.kernels.choosing import choice, compiled
from loratune.kernels.support import Support, assuming

# Tiles this small make every matrix here span several.
MACHINES = {
    "avx2": Support(bf16=False, fp16=False, int8=False, tile_elements=2**10),
    "avx512": Support(bf16=True, fp16=False, int8=True, tile_elements=2**10, bf16_block_rows=4),
    "cuda routes": Support(bf16=True, fp16=True, int8=True, tile_elements=2**10, cuda=True, fp8=True),
}


@pytest.fixture(params=MACHINES)
def machine(request, monkeypatch):
    def exact_mm(left, right):
        """Holds operands to the rules of torch._int_mm on CUDA, which the CPU's does not check."""
        if MACHINES[request.param].cuda:
            assert len(left) > 16 and left.is_contiguous() and right.T.is_contiguous()
        assert left.dtype == right.dtype == torch.int8 and right.shape[0] % 8 == right.shape[1] % 8 == 0
        return torch._int_mm(left, right)

    def scaled_mm(left, right, row_scales, column_scales):
        """The same for torch._scaled_mm."""
        assert left.is_contiguous() and right.T.is_contiguous() and right.shape[0] % 16 == right.shape[1] % 16 == 0
        assert row_scales.shape == (len(left), 1) and column_scales.shape == (1, right.shape[1])
        return (left.float() @ right.float() * row_scales * column_scales).bfloat16()

    monkeypatch.setattr("loratune.kernels.matrices.int8.int8_mm", exact_mm)
    monkeypatch.setattr("loratune.kernels.matrices.fp8.fp8_mm", scaled_mm)
    with assuming(MACHINES[request.param]):
        yield


@pytest.fixture(autouse=True)
def fresh_choices(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(choice, "kernels", {})
    monkeypatch.setattr(compiled, "_variants", {})
    monkeypatch.setattr(compiled, "_given_up", set())
