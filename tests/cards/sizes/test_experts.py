"""What a layer of 128 experts costs the host."""

import pytest
from standin import counts

from loratune.model import experts

# Narrow, so that the weights load quickly.
SIZES = {"num_hidden_layers": 1, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 64}


@pytest.mark.parametrize("quantization", ["none", "int8", "nf4"])
def test_experts_take_few_launches_and_no_wait(train, warned, monkeypatch, quantization):
    costs = []

    def counted(*args):
        launches = counts.launches
        waits = counts.waits
        result = experts.run_experts(*args)
        costs.append((counts.launches - launches, counts.waits - waits))
        return result

    monkeypatch.setattr("loratune.model.conversion.run_experts", counted)
    train(2, family="qwen3_moe", sizes=SIZES, quantization=quantization)
    launches, waits = costs[-1]
    assert 0 < launches < 25 and waits == 0
    assert warned() == []
