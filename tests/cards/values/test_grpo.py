"""GRPO on cards: sampling between steps, a temperature in the head's kernel, and the reference from the host."""

import pytest

from loratune import FineTuner
from tests.cards.expectations import TOLERANCES
from tests.objectives import rollouts
from tests.objectives.formulas import Models, second_step
from tests.reference import assert_same_step


@pytest.mark.parametrize(("strategy", "devices", "dtype"), [("single", 1, "bf16"), ("device_map", 2, "fp32")])
def test_grpo_follows_its_formula(tmp_path, strategy, devices, dtype):
    setup = rollouts.sampler(tmp_path)
    out = tmp_path / "out"
    keys = rollouts.config(setup, out, strategy=strategy, devices=devices, dtype=dtype, beta=0.5, max_new_tokens=3)
    # Replies of one length leave only the KL term in the loss. A long first step lifts that above bf16's rounding.
    keys["learning_rate"] = 1e-2
    FineTuner(**keys).train(keys["dataset"][2:3])

    models = Models(setup.model, out / "checkpoints/step-1", setup.adapter)
    (loss, gradients), _ = rollouts.formula_step(models, rollouts.replies_of(out, 2), beta=0.5)
    assert_same_step(second_step(out), (loss, gradients), TOLERANCES[dtype])
