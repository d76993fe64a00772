"""Each objective as its paper writes it, on plain transformers + PEFT, one unpadded sequence at a time."""

from pathlib import Path

import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import load_file

from tests.data.conftest import byte_tokenizer
from tests.reference import plain_model
from tests.steering import lines

# Prompts and replies of very different lengths. The second pair's replies start alike.
TEXTS = [
    ("Which river runs through Vienna, Bratislava, Budapest and Belgrade?", "The Danube.", "The Rhine, I believe."),
    ("Add 2 and 3.", "It is 5.", "It is 6, or maybe 7."),
    ("Hi", "Hello there, how can I help you today?", "No"),
    ("Name a prime number between ten and twenty, and say why it is one.", "13", "15, since it is odd"),
    ("Spell cat.", "c-a-t", "k"),
]
PAIRS = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in TEXTS]
LABELLED = [
    {"prompt": prompt, "completion": replies[index % 2], "label": index % 2 == 0}
    for index, (prompt, *replies) in enumerate(TEXTS)
]
TOKENIZER = byte_tokenizer()


def reply_logprobs(model, prompt, reply):
    """Of the reply's tokens and its end token."""
    start = TOKENIZER.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n", add_special_tokens=False)
    end = TOKENIZER.encode(f"{reply}<|im_end|>", add_special_tokens=False)
    logits = model(input_ids=torch.tensor([start + end]), use_cache=False).logits[0, len(start) - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(end), reduction="none")


class Models:
    """The policy, and the reference: the base with `start`, or with no adapter."""

    def __init__(self, model, adapter, start):
        self.policy = PeftModel.from_pretrained(plain_model(model), adapter, is_trainable=True).eval()
        self.reference = PeftModel.from_pretrained(plain_model(model), start).eval() if start else plain_model(model)

    def logprobs(self, prompt, reply):
        return reply_logprobs(self.policy, prompt, reply)

    def log_ratio(self, prompt, reply):
        with torch.no_grad():
            at_first = reply_logprobs(self.reference, prompt, reply).sum()
        return self.logprobs(prompt, reply).sum() - at_first


def smoothed(margin, label_smoothing):
    return -(1 - label_smoothing) * torch.sigmoid(margin).log() - label_smoothing * torch.sigmoid(-margin).log()


def dpo(models, rows, beta=0.1, label_smoothing=0, sft_weight=0):
    for row in rows:
        chosen, rejected = (beta * models.log_ratio(row["prompt"], row[side]) for side in ("chosen", "rejected"))
        supervised = -models.logprobs(row["prompt"], row["chosen"]).mean()
        yield smoothed(chosen - rejected, label_smoothing) + sft_weight * supervised, chosen, rejected


def simpo(models, rows, beta=2.0, gamma=0.5, label_smoothing=0, sft_weight=0):
    for row in rows:
        chosen, rejected = (models.logprobs(row["prompt"], row[side]).mean() for side in ("chosen", "rejected"))
        loss = smoothed(beta * chosen - beta * rejected - gamma, label_smoothing) - sft_weight * chosen
        yield loss, beta * chosen, beta * rejected


def orpo(models, rows, beta=0.1):
    for row in rows:
        chosen, rejected = (models.logprobs(row["prompt"], row[side]).mean() for side in ("chosen", "rejected"))
        chosen_odds, rejected_odds = (mean.exp() / (1 - mean.exp()) for mean in (chosen, rejected))
        yield -chosen - beta * torch.sigmoid((chosen_odds / rejected_odds).log()).log(), beta * chosen, beta * rejected


def kto_estimate(models, rows):
    with torch.no_grad():
        ratios = [models.log_ratio(row["prompt"], rows[index - 1]["completion"]) for index, row in enumerate(rows)]
    return torch.stack(ratios).mean().clamp(min=0)


def kto(models, rows, beta=0.1, desirable_weight=1, undesirable_weight=1):
    kl = kto_estimate(models, rows)
    for row in rows:
        ratio = models.log_ratio(row["prompt"], row["completion"])
        if row["label"]:
            yield desirable_weight * (1 - torch.sigmoid(beta * (ratio - kl))), beta * ratio, None
        else:
            yield undesirable_weight * (1 - torch.sigmoid(beta * (kl - ratio))), None, beta * ratio


FORMULAS = {"dpo": dpo, "simpo": simpo, "orpo": orpo, "kto": kto}


def second_step(folder):
    """A run's loss and gradients. Adam's first moment is 0.9 of the one before, and a tenth of the gradient."""
    first, second = (load_file(Path(folder) / f"checkpoints/step-{step}/optimizer.safetensors") for step in (1, 2))
    moments = [key for key in second if key.endswith("/exp_avg")]
    gradients = {key.removesuffix("/exp_avg"): (second[key] - 0.9 * first[key]) * 10 for key in moments}
    return lines(folder)[1]["loss"], gradients


def paper_step(models, objective, rows, **keys):
    """The mean loss and its gradients, as `peft_step` gives them, and each side's mean reward."""
    losses, chosen, rejected = zip(*FORMULAS[objective](models, rows, **keys), strict=True)
    loss = torch.stack(losses).mean()
    models.policy.zero_grad()
    loss.backward()
    gradients = {n.replace(".default", ""): p.grad for n, p in models.policy.named_parameters() if p.grad is not None}
    rewards = {
        f"reward_{side}": torch.stack([value for value in values if value is not None]).mean().item()
        for side, values in (("chosen", chosen), ("rejected", rejected))
    }
    return (loss.item(), gradients), rewards
