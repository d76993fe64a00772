"""What is done with a tuner's current weights: replying, and writing them out. Each says which they are."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loratune.errors import InputError
from loratune.export import hub, merge
from loratune.export.gguf import export_gguf
from loratune.export.peft_model import load_peft_model
from loratune.generate.prompts import Prompts
from loratune.generate.replies import OnText, reply
from loratune.generate.sampling import Sampling
from loratune.operations.current import Ready
from loratune.report.card import model_card
from loratune.system.terminal import log

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedTokenizerBase


def _tokenizer(weights: Ready) -> "PreTrainedTokenizerBase":
    if weights.prepared.tokenizer is None:
        model = weights.prepared.config.model
        raise InputError(f"{model} has no tokenizer, so it cannot reply in text. Add its files.")
    return weights.prepared.tokenizer


def continues_text(weights: Ready) -> bool:
    """Whether they were trained on plain text, so that a string is a text to go on with."""
    return weights.run is not None and weights.run.record.trained_on_plain_text


def replies(weights: Ready, prompts: Prompts, sampling: Sampling, on_text: OnText | None) -> list[Any]:
    """For each prompt a reply, or with `n` a list of them."""
    if on_text and not prompts.is_single:
        raise InputError("`on_text` streams one reply. Pass one prompt, or leave it out.")
    if on_text and (sampling.n or 1) > 1:
        raise InputError("`on_text` streams one reply. Leave out `n`, or `on_text`.")
    tokenizer = _tokenizer(weights)
    task = partial(
        reply,
        tokenizer=tokenizer,
        prompts=prompts.token_ids(tokenizer, continues_text(weights)),
        sampling=sampling.seeded(),  # here, so that every rank has the same seed
        continues_text=prompts.are_continued(continues_text(weights)),
        on_text=on_text if weights.can_stream else None,
    )
    if not (on_text and weights.has_replied):  # a chat says it once, not between its turns
        log.info(f"Replying with {weights.description}.")
    weights.has_replied = True
    texts = [each.text for each in weights.generate(task)]
    if on_text and not weights.can_stream:
        on_text(texts[0])
    if sampling.n is None:
        return texts
    return [texts[start : start + sampling.n] for start in range(0, len(texts), sampling.n)]


def merge_into(weights: Ready, out_dir: Path) -> Path:
    """Write the base model with the weights added in."""
    with weights.adapter_folder() as folder:
        log.info(f"Merging {weights.description}.")
        weights.prepared.base_files()  # for its warning, and its refusal of an adapter that does not fit
        return merge.merge(weights.prepared.unplaced, folder, out_dir, weights.prepared.tokenizer)


def to_peft(weights: Ready, is_trainable: bool, options: dict[str, Any]) -> "PeftModel":
    """The weights as a new PEFT model, which shares nothing with the tuner."""
    with weights.adapter_folder() as folder:
        log.info(f"Loading {weights.description}, with transformers and PEFT.")
        weights.prepared.base_files()  # for its warning, and its refusal of an adapter that does not fit
        return load_peft_model(weights.prepared.unplaced, folder, is_trainable, options)


def _refuse_rescaled(weights: Ready, verb: str) -> None:
    if weights.is_rescaled:
        raise InputError(
            f"`{verb}` passes an adapter on as it is stored, and these weights are {weights.description}. "
            "Open it without that key, or use `merge`, which keeps the new scale."
        )


def export(weights: Ready, out_dir: Path, base: str | os.PathLike[str] | None) -> Path:
    """Write the weights as a GGUF adapter."""
    _refuse_rescaled(weights, "export")
    prepared = weights.prepared
    with weights.adapter_folder() as folder:
        log.info(f"Exporting {weights.description}.")
        return export_gguf(prepared.unplaced, folder, out_dir, prepared.tokenizer, base, continues_text(weights))


def push(weights: Ready, repo_id: str, private: bool) -> str:
    """A run's result goes as it is, with its card. Other weights get their tokenizer and a card here."""
    _refuse_rescaled(weights, "push_to_hub")
    with weights.adapter_folder() as folder:
        log.info(f"Pushing {weights.description}.")
        if weights.run and weights.run.folder == folder:
            return hub.push(folder, repo_id, private, weights.run.record.files)
        with tempfile.TemporaryDirectory() as temporary:
            staged = Path(temporary)
            if weights.prepared.tokenizer is not None:
                weights.prepared.tokenizer.save_pretrained(staged)
            tokenizer_files = os.listdir(staged)
            for path in folder.glob("adapter_*"):
                shutil.copyfile(path, staged / path.name)
            card = model_card(weights.prepared.config, None, weights.prepared.unplaced.auto_class_name)
            (staged / "README.md").write_text(card, encoding="utf-8")
            return hub.push(staged, repo_id, private, tokenizer_files, source=folder)
