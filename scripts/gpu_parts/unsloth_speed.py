"""Unsloth on the model and examples of `speed`. It has to be imported before transformers, which the others import."""

import os

from gpu_parts.bench import Bench, Result


def supervised(bench: Bench) -> Result:
    os.chdir(bench.folder)  # it writes a cache in the working directory
    from unsloth import FastLanguageModel

    from gpu_parts import models, plain, speed

    model, _ = FastLanguageModel.from_pretrained(models.model(bench, "8B"), max_seq_length=2048, load_in_4bit=False)
    lora = {"r": 16, "lora_alpha": 32, "target_modules": plain.LINEARS}
    return speed.best_split(bench, FastLanguageModel.get_peft_model(model, **lora, use_gradient_checkpointing=False))
