"""The preference objectives against their papers' formulas, through the public interface.

In a first step the policy is still the reference, and every log-ratio is 0. So the second step is the one compared.
"""

import json
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from loratune import FineTuner
from loratune.data.steps import Steps
from loratune.model.network import Network
from loratune.placement.placed import PlacedModel
from tests.objectives import rollouts
from tests.objectives.formulas import LABELLED, PAIRS, TOKENIZER, Models, kto_estimate, paper_step, second_step
from tests.reference import assert_same_step, moved_adapter, tiny_model, write_rows
from tests.steering import adapter_bytes, assert_close_adapters, free_port, lines

KEYS = {
    "dpo": {"beta": 0.3, "label_smoothing": 0.1, "sft_weight": 0.2},
    "simpo": {"gamma": 0.3, "label_smoothing": 0.1, "sft_weight": 0.2},
    "orpo": {},
    "kto": {"beta": 0.2, "desirable_weight": 3, "undesirable_weight": 0.5},
}
TWO_STEPS = {"max_steps": 2, "save_steps": 1, "batch_size": 5, "learning_rate": 2e-3, "max_grad_norm": 0}
each_objective = pytest.mark.parametrize("objective", KEYS)


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preferences")
    model = tiny_model(folder / "model", num_hidden_layers=2)
    TOKENIZER.save_pretrained(model)
    return SimpleNamespace(
        model=model,
        adapter=moved_adapter(folder / "adapter", model),
        pairs=write_rows(folder / "pairs.jsonl", PAIRS),
        labelled=write_rows(folder / "labelled.jsonl", LABELLED),
    )


def config(setup, objective, output_dir, **keys):
    dataset = setup.labelled if objective == "kto" else setup.pairs
    base = {"model": setup.model, "adapter": setup.adapter, "dataset": dataset, "output_dir": str(output_dir)}
    return base | {"objective": objective, "dtype": "fp32", "sample_replies": 0} | TWO_STEPS | KEYS[objective] | keys


def assert_follows_the_paper(keys):
    folder, objective = Path(keys["output_dir"]), keys["objective"]
    rows = LABELLED if objective == "kto" else PAIRS
    in_order = [rows[index] for index in Steps(FineTuner(**keys).config, len(rows)).examples(2)]
    models = Models(keys["model"], folder / "checkpoints/step-1", keys["adapter"])
    expected, rewards = paper_step(models, objective, in_order, **KEYS[objective])
    assert_same_step(second_step(folder), expected)

    line = lines(folder)[1]
    assert {name: line[name] for name in rewards} == pytest.approx(rewards, rel=1e-3)
    assert line["reward_margin"] == pytest.approx(rewards["reward_chosen"] - rewards["reward_rejected"], rel=1e-3)
    if objective == "kto":
        assert line["kl"] == pytest.approx(kto_estimate(models, in_order).item(), rel=1e-3) and line["kl"] > 0


@each_objective
@pytest.mark.parametrize(
    "placement",
    [
        {},
        {"strategy": "offload", "micro_batch_tokens": 1},
        {"strategy": "device_map", "devices": 2, "micro_batch_tokens": 250},
    ],
    ids=str,
)
def test_in_one_process(setup, tmp_path, objective, placement):
    keys = config(setup, objective, tmp_path / "out", offload_dir=str(tmp_path), **placement)
    FineTuner(**keys).train()
    assert_follows_the_paper(keys)


def test_on_two_ranks(setup, tmp_path):
    cases = [
        config(setup, objective, tmp_path / f"{objective}-{strategy}", strategy=strategy, micro_batch_tokens=tokens)
        for objective in KEYS
        for strategy, tokens in (("ddp", 1), ("fsdp", 250))
    ]
    sampler = rollouts.sampler(tmp_path)
    rewarded = [rollouts.config(sampler, tmp_path / f"grpo-{beta}", strategy="ddp", beta=beta) for beta in (0, 0.5)]
    failing = rollouts.config(sampler, tmp_path / "failing", strategy="ddp", max_steps=1, failing_rank=1)
    (tmp_path / "cases.json").write_text(json.dumps([*cases, *rewarded, failing]))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    done = subprocess.run([*launcher, "-m", "tests.ranks", tmp_path / "cases.json"], capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    for keys in cases:
        assert_follows_the_paper(keys)
    for keys in rewarded:
        rollouts.assert_follows_the_formula(keys)
    assert adapter_bytes(tmp_path / "failing")


def test_with_no_adapter_the_reference_is_the_base(setup, tmp_path):
    keys = config(setup, "dpo", tmp_path / "out", adapter=None)
    FineTuner(**keys).train()
    assert_follows_the_paper(keys)


def test_pairs_get_dpo_and_its_defaults_unasked(setup, tmp_path, said):
    tuner = FineTuner(setup.model, output_dir=tmp_path, max_steps=1, warmup_steps=0, new_tokens=["Danube"])
    tuner.train(PAIRS)
    (line,) = lines(tmp_path)
    assert "dpo" in said.text.lower() and line["learning_rate"] == 1e-5
    assert line["loss"] == pytest.approx(math.log(2))  # the new token's first rows are the reference's too


def test_a_prompt_goes_through_the_layers_once(setup, tmp_path, monkeypatch):
    seen, forward = [], Network.forward

    def spy(self, batch):
        seen.append((batch.host.input_ids.numel(), batch.lengths, batch.target_counts))
        return forward(self, batch)

    monkeypatch.setattr(Network, "forward", spy)
    FineTuner(**config(setup, "dpo", tmp_path, dataset=PAIRS[:1], max_steps=1)).train()
    for rows, lengths, targets in seen[-2:]:  # the reference's pass, and the step
        prompt = len(
            TOKENIZER.apply_chat_template(
                [{"role": "user", "content": PAIRS[0]["prompt"]}], return_dict=False, add_generation_prompt=True
            )
        )
        assert targets == [len(PAIRS[0][side]) + 1 for side in ("chosen", "rejected")]
        assert rows == sum(lengths) - (prompt - 1)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_stopped_run_resumes_with_the_same_reference(setup, tmp_path, monkeypatch, objective):
    def stop_at_four(line):
        if line["step"] == 4:
            raise ValueError("stop")

    def run(name, on_step=None, **keys):
        longer = {"batch_size": 2, "max_steps": 6, "save_steps": 100, "offload_dir": str(tmp_path)}
        FineTuner(**config(setup, objective, tmp_path / name, **longer, **keys)).train(on_step=on_step)

    run("whole")
    for name in ("resumed", "moved"):
        with pytest.raises(ValueError, match="stop"):
            run(name, stop_at_four)
    if objective == "dpo":  # the first epoch has seen every pair
        monkeypatch.setattr(PlacedModel, "as_it_began", None)
    run("resumed")
    run("moved", strategy="offload")
    assert adapter_bytes(tmp_path / "resumed") == adapter_bytes(tmp_path / "whole")
    assert_close_adapters(tmp_path / "moved", tmp_path / "whole")


@each_objective
def test_evaluation_follows_the_paper_during_a_run_and_after_it(setup, tmp_path, objective):
    keys = config(setup, objective, tmp_path)
    FineTuner(**keys, eval_dataset=keys["dataset"]).train()
    rows = LABELLED if objective == "kto" else PAIRS
    (loss, _), rewards = paper_step(Models(setup.model, tmp_path, setup.adapter), objective, rows, **KEYS[objective])

    during = lines(tmp_path, having="eval_loss")[-1]
    after = FineTuner.load(tmp_path).evaluate()
    assert during["eval_loss"] == pytest.approx(loss, rel=1e-4) and after["eval_loss"] == pytest.approx(loss, rel=1e-4)
    assert {name: after[name] for name in rewards} == pytest.approx(rewards, rel=1e-3)
    assert after["reward_accuracy"] == during["eval_reward_accuracy"] > 0
