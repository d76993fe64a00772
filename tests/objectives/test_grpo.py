"""GRPO's steps, through the public interface. test_preferences.py has it on two ranks under a launcher."""

import os
import threading

import pytest
import torch
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict

from loratune import FineTuner, InputError
from loratune.kernels.logprobs import LogitTransform
from loratune.model.network import Network
from loratune.train.update import Updater
from tests.objectives import rollouts
from tests.objectives.formulas import TOKENIZER, Models, second_step
from tests.objectives.rollouts import GROUP, assert_follows_the_formula, config, replies_of
from tests.reference import assert_same_step, plain_model
from tests.steering import adapter_bytes, assert_close_adapters, edit_plans, lines

each_beta = pytest.mark.parametrize("beta", [0, 0.5])


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    return rollouts.sampler(tmp_path_factory.mktemp("grpo"))


@pytest.fixture(scope="module")
def runs(setup, tmp_path_factory):
    """The keys of a finished run on one device, by its beta."""
    folder = tmp_path_factory.mktemp("runs")
    runs = {beta: config(setup, folder / str(beta), beta=beta) for beta in (0, 0.5)}
    for keys in runs.values():
        FineTuner(**keys).train()
    return runs


@each_beta
def test_on_one_device(runs, beta):
    assert_follows_the_formula(runs[beta])


@each_beta
@pytest.mark.parametrize(
    "placement",
    [{"strategy": "offload", "micro_batch_tokens": 1}, {"strategy": "device_map", "devices": 2}],
    ids=str,
)
def test_other_placements_sample_the_same_and_follow_the_formula(setup, runs, tmp_path, placement, beta):
    keys = config(setup, tmp_path / "out", beta=beta, **placement)
    FineTuner(**keys).train()
    assert_follows_the_formula(keys)
    assert replies_of(keys["output_dir"], 2) == replies_of(runs[beta]["output_dir"], 2)


@pytest.mark.parametrize(
    "shortcuts", [{"packing": False, "padding": True}, {"packing": False, "padding": False, "chunked_loss": False}]
)
def test_models_that_cannot_be_packed(setup, tmp_path, monkeypatch, shortcuts):
    edit_plans(monkeypatch, shortcuts=shortcuts | {"shared_prefix": False})
    keys = config(setup, tmp_path / "out", beta=0.5, adapter=None)
    FineTuner(**keys).train()
    assert_follows_the_formula(keys)


def test_the_temperature_divides_logits_after_their_soft_cap():
    transform = LogitTransform(scale=3, softcap=2)
    logits = torch.linspace(-2, 2, 9)
    torch.testing.assert_close(transform.at_temperature(0.7)(logits), transform(logits) / 0.7)


def test_a_head_that_is_trained_whole_has_the_temperature_too(setup, tmp_path):
    keys = config(setup, tmp_path / "out", beta=0.5, adapter=None, modules_to_save=["lm_head"])
    FineTuner(**keys).train()
    models = Models(setup.model, tmp_path / "out/checkpoints/step-1", None)
    _, kl = rollouts.formula_step(models, replies_of(tmp_path / "out", 2), beta=0.5)
    assert lines(tmp_path / "out")[1]["kl"] == pytest.approx(kl, rel=1e-3)


@each_beta
def test_trl_takes_the_same_step_on_the_same_replies(runs, tmp_path, beta):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    keys = runs[beta]
    replies = replies_of(keys["output_dir"], 2)
    rows = {"prompt": replies["prompts"][::GROUP], "kind": replies["kind"][::GROUP]}
    gradients = {}

    class OnOurReplies(GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return replies["completion_ids"], None, None

    class KeepGradients(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.update(rollouts.gradients_of(model))

    same = {key: keys[key] for key in ("beta", "temperature", "num_generations", "reward_weights", "max_grad_norm")}
    size = {"per_device_train_batch_size": len(replies["kind"]), "max_steps": 1, "shuffle_dataset": False}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    model = PeftModel.from_pretrained(plain_model(keys["model"]), keys["adapter"], is_trainable=True)
    trainer = OnOurReplies(
        model,
        [rollouts.spread, rollouts.length],
        GRPOConfig(tmp_path, use_cpu=True, bf16=False, gradient_checkpointing=False, **same, **size, **quiet),
        train_dataset=Dataset.from_dict(rows),
        processing_class=type(TOKENIZER).from_pretrained(keys["model"]),
        callbacks=[KeepGradients()],
    )
    # It has taken the first adapter for its reference.
    set_peft_model_state_dict(model, load_peft_weights(f"{keys['output_dir']}/checkpoints/step-1"))
    loss = trainer.train().training_loss
    assert_same_step(second_step(keys["output_dir"]), (loss, gradients))
    theirs = trainer.state.log_history[0]
    ours = lines(keys["output_dir"])[1]
    assert [ours["reward"], ours["reward_std"]] == pytest.approx([theirs["reward"], theirs["reward_std"]])


def test_a_prompt_goes_through_the_layers_once_and_a_group_of_equal_rewards_not_at_all(setup, tmp_path, monkeypatch):
    seen, forward = [], Network.forward
    monkeypatch.setattr(Network, "forward", lambda self, batch: seen.append(batch) or forward(self, batch))
    keys = config(setup, tmp_path / "out", max_steps=1)
    FineTuner(**keys | {"dataset": keys["dataset"][:2]}).train()

    replies = replies_of(keys["output_dir"], 1)
    trained = [ids for ids, kind in zip(replies["completion_ids"], replies["kind"], strict=True) if kind == "varied"]
    prompt = TOKENIZER.apply_chat_template(keys["dataset"][0]["prompt"], add_generation_prompt=True, return_dict=False)
    batch = seen[-1]
    assert batch.target_counts == [len(ids) for ids in trained]
    assert batch.rows == len(prompt) - 1 + sum(1 + len(ids) for ids in trained)


def test_a_run_with_no_signal_runs_no_backward_pass_and_says_so(setup, tmp_path, monkeypatch, said):
    keys = config(setup, tmp_path / "out", max_steps=11, max_new_tokens=1, save_steps=100)
    monkeypatch.setattr("loratune.placement.single.Single.forward_backward", None)
    FineTuner(**keys | {"dataset": keys["dataset"][1:2]}).train()
    assert said.text.count("no signal in steps 1 to 10") == 1 and "cut at `max_new_tokens`" in said.text
    assert {(line["loss"], line["grad_norm"], line["no_signal_share"]) for line in lines(tmp_path / "out")} == {
        (0, 0, 1)
    }


def test_replies_depend_on_the_seed_the_step_and_the_row_alone(setup, tmp_path):
    def groups(name, step, **keys):
        frozen = config(setup, tmp_path / name, learning_rate=1e-30, **keys)
        FineTuner(**frozen).train()
        replies = replies_of(frozen["output_dir"], step)
        return {str(replies["prompts"][i]): replies["completion_ids"][i : i + GROUP] for i in range(0, 8, GROUP)}

    first = groups("five", 1)
    assert groups("two", 1, batch_size=2, max_steps=1) == first
    assert all(len(set(map(tuple, group))) > 1 for group in first.values())
    everything = [replies_of(tmp_path / "five", step)["completion_ids"] for step in (1, 2)]
    assert sorted(everything[0]) != sorted(everything[1])


def test_a_step_that_runs_out_of_memory_is_not_sampled_again(setup, runs, tmp_path, monkeypatch):
    calls, failures, zero = [], [MemoryError()], Updater.zero

    def spread(completion_ids, kind):
        calls.append(len(kind))
        return rollouts.spread(completion_ids, kind)

    def failing_once(self):
        if failures:
            raise failures.pop()
        zero(self)

    monkeypatch.setattr(Updater, "zero", failing_once)
    FineTuner(**config(setup, tmp_path / "out", rewards=[spread, rollouts.length])).train()
    assert calls == [GROUP, 5 * GROUP, 5 * GROUP]  # the trial, and two steps
    assert_close_adapters(tmp_path / "out", runs[0]["output_dir"])


def test_a_notebooks_function_on_two_workers_fails_and_the_run_resumes_in_one_process(setup, tmp_path, said):
    lock = threading.Lock()  # which no pickler can send to a worker
    processes = set()

    def spread(completion_ids, kind, trainer_state, **_):
        with lock:
            processes.add(os.getpid())
        if trainer_state.global_step == 3 and "equal" in kind:
            raise KeyError("not yet")
        return rollouts.spread(completion_ids, kind)

    def tuner(name, function, **keys):
        longer = {"max_steps": 5, "save_steps": 100, "beta": 0.5, "rewards": [function, rollouts.length]}
        rows = config(setup, tmp_path / "rows")["dataset"]
        return FineTuner(**config(setup, tmp_path / name, dataset=rows, eval_dataset=rows[2:], **longer, **keys))

    message = r"On the list, row 2, the reward function `spread` raised KeyError: 'not yet' \(.*test_grpo.py, line"
    with pytest.raises(RuntimeError, match=message):
        tuner("moved", spread, strategy="ddp", devices=2, eval_steps=2).train()
    assert processes == {os.getpid()}
    with pytest.raises(RuntimeError, match=message):
        tuner("resumed", spread).train()

    tuner("whole", rollouts.spread, eval_steps=2).train()
    assert "has changed" not in said.text
    for name in ("moved", "resumed"):
        tuner(name, rollouts.spread).train()
        assert f"Resuming from {tmp_path / name}/checkpoints/step-3" in said.text
    assert "The code of `rewards` has changed" in said.text
    assert adapter_bytes(tmp_path / "resumed") == adapter_bytes(tmp_path / "whole")
    assert_close_adapters(tmp_path / "moved", tmp_path / "whole")
    assert lines(tmp_path / "moved", "eval_reward")[0] == lines(tmp_path / "whole", "eval_reward")[0]


def test_the_plan_counts_the_cache_and_leaves_fsdp_out(setup, tmp_path):
    keys = config(setup, tmp_path / "out", dataset=[{"prompt": "Hi"}], max_new_tokens=100, rewards=["valid_json"] * 2)
    prompt = len("user\nHi\nassistant\n") + 3
    one_token = 2 * 2 * 2 * 16 * 4  # keys and values, layers, heads, their width, bytes
    plan = FineTuner(**keys).plan(gpus="2x24GB")
    cache = (prompt + GROUP * 100) * one_token
    assert cache <= plan.memory["keys and values"] < 1.2 * cache  # with the logits
    assert plan.micro_batch_tokens == GROUP * (prompt + 100) and "gather" in plan.rejected["fsdp"]
    with pytest.raises(InputError, match="does not run under `strategy: fsdp`.*ddp.*device_map"):
        FineTuner(**keys, strategy="fsdp", devices=2).train()
