"""A tiny GRPO run that records its replies, and its second step by the formula on plain transformers + PEFT.

In a first step the policy is still the reference, and the KL term is 0. So the second is the one compared.
"""

import json
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
import torch

from tests.objectives.formulas import TEXTS, TOKENIZER, Models, second_step
from tests.reference import assert_same_step, moved_adapter, plain_model, tiny_model
from tests.steering import lines

GROUP = 4
WEIGHTS = [1.0, 0.25]
TEMPERATURE = 0.7
KINDS = ("varied", "equal", "varied", "partly unscored", "varied")


def sampler(folder, model_type="llama", **changes):
    """A model that ends its replies often, so that their lengths differ, and an adapter to start from."""
    model = tiny_model(folder / "sampler", model_type, num_hidden_layers=2, tie_word_embeddings=False, **changes)
    plain = plain_model(model)
    plain.lm_head.weight.data[TOKENIZER.eos_token_id] *= 6
    plain.save_pretrained(model)
    TOKENIZER.save_pretrained(model)
    return SimpleNamespace(model=model, adapter=moved_adapter(folder / "start", model))


def spread(completion_ids, kind, **_):
    """Any number that the tokens decide."""
    scores = [0.1 if own == "equal" else sum(ids) % 17 / 4 for ids, own in zip(completion_ids, kind, strict=True)]
    return [None if kind[place] == "partly unscored" and place % GROUP == 1 else s for place, s in enumerate(scores)]


def length(completion_ids, kind, **_):
    return [len(ids) if own == "varied" else None for ids, own in zip(completion_ids, kind, strict=True)]


def recorded_length(prompts, completion_ids, kind, record, trainer_state, **_):
    replies = {"prompts": prompts, "completion_ids": completion_ids, "kind": kind}
    Path(f"{record[0]}-{trainer_state.global_step + 1}.json").write_text(json.dumps(replies))
    return length(completion_ids, kind)


def config(setup, output_dir, **keys):
    rows = [
        {"prompt": [{"role": "user", "content": text[0]}], "kind": kind, "record": str(output_dir)}
        for text, kind in zip(TEXTS, KINDS, strict=True)
    ]
    return {
        "model": setup.model,
        "adapter": setup.adapter,
        "dataset": rows,
        "output_dir": str(output_dir),
        "offload_dir": str(output_dir.parent),
        "rewards": [f"{__file__}:spread", f"{__file__}:recorded_length"],
        "reward_weights": WEIGHTS,
        "num_generations": GROUP,
        "max_new_tokens": 10,
        "temperature": TEMPERATURE,
        "dtype": "fp32",
        "sample_replies": 0,
        "max_steps": 2,
        "save_steps": 1,
        "batch_size": 5,
        "learning_rate": 2e-3,
        "max_grad_norm": 0,
    } | keys


def replies_of(folder, step):
    return json.loads(Path(f"{folder}-{step}.json").read_text())


def rewards_of(replies):
    rewards = []
    for scores in zip(spread(**replies), length(**replies), strict=True):
        parts = [weight * score for weight, score in zip(WEIGHTS, scores, strict=True) if score is not None]
        rewards.append(sum(parts) if parts else None)
    return rewards


def _logprobs(model, prompt, ids):
    start = TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    logits = model(input_ids=torch.tensor([start + ids]), use_cache=False).logits[0, len(start) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(ids)), ids]


def gradients_of(model):
    return {n.replace(".default", ""): p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


def formula_step(models, replies, beta):
    """The loss with its gradients, and the mean KL term."""
    rewards = rewards_of(replies)
    losses = []
    kls = []
    for place, (prompt, ids) in enumerate(zip(replies["prompts"], replies["completion_ids"], strict=True)):
        group = [reward for reward in rewards[place // GROUP * GROUP :][:GROUP] if reward is not None]
        advantage = 0 if rewards[place] is None else (rewards[place] - fmean(group)) / (stdev(group) + 1e-4)
        now = _logprobs(models.policy, prompt, ids)
        with torch.no_grad():
            at_first = _logprobs(models.reference, prompt, ids)
        ratio = (now - now.detach()).exp()
        kls.append((at_first - now).exp() - (at_first - now) - 1)
        losses.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + beta * kls[-1] * ratio)
    loss = torch.cat(losses).mean()
    loss.backward()
    return (loss.item(), gradients_of(models.policy)), torch.cat(kls).mean().item()


def assert_follows_the_formula(keys):
    folder = Path(keys["output_dir"])
    beta = keys.get("beta", 0)
    replies = replies_of(folder, 2)
    expected, kl = formula_step(Models(keys["model"], folder / "checkpoints/step-1", keys["adapter"]), replies, beta)
    assert_same_step(second_step(folder), expected)

    ids = replies["completion_ids"]
    rewards = [reward for reward in rewards_of(replies) if reward is not None]
    figures = {
        "reward": fmean(rewards),
        "reward_std": stdev(rewards),
        "rewards/spread": fmean(score for score in spread(**replies) if score is not None),
        "completion_length": fmean(map(len, ids)),
        "target_tokens": sum(map(len, ids)),
        "cut_share": fmean(own[-1] != TOKENIZER.eos_token_id for own in ids),
        "no_signal_share": 1 / len(KINDS),
    }
    if beta:
        figures["kl"] = kl
    line = lines(folder)[1]
    assert 0 < line["cut_share"] < 1
    assert {name: line[name] for name in figures} == pytest.approx(figures, rel=1e-3)
