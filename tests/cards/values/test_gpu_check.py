"""The parts of scripts/gpu_check.py that differ on a card, with toy models. programs/ starts the script itself."""

import gpu_check
import pytest
from gpu_parts.bench import Bench


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"), tiny=True, devices=1, device="cuda")


@pytest.mark.parametrize("name", ["parity nf4", "speed peft"])
def test_a_part_passes(bench, name):
    result = gpu_check.parts(bench)[name](bench)
    assert result["ok"], result


@pytest.mark.parametrize("name", ["speed half", "speed offload"])
def test_a_measured_part_finds_the_steps_one_wait(bench, name):
    result = gpu_check.parts(bench)[name](bench)
    assert result["ok"] and result["peak_bytes"] > 0, result
    assert len(result["host_waits"]) == 1
