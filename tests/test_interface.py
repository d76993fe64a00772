"""The public interface, spelt out. Names may be added to it, and none may go or change its default."""

import inspect
import json
from dataclasses import asdict

import pytest
import typer

import loratune
from loratune import FineTuner
from loratune.cli import app
from loratune.generate.sampling import Sampling
from tests.steering import lines

METHODS = {
    "__init__": "self model",
    "from_yaml": "path",
    "load": "run_dir",
    "plan": "self gpus ram",
    "train": "self dataset eval_dataset on_step",
    "evaluate": "self dataset generate compare",
    "generate": "self prompts on_text",
    "merge": "self out_dir",
    "push_to_hub": "self repo_id private",
}
COMMANDS = {
    "train": "config overrides",
    "plan": "config overrides --gpus --ram --json",
    "preview": "config overrides --limit --json",
    "eval": "run_dir dataset overrides --generate --json",
    "generate": "run_dir prompt overrides --max-new-tokens --temperature --top-p --top-k --repetition-penalty --seed",
    "merge": "run_dir out_dir overrides",
    "init": "model dataset",
    "doctor": "--json",
}
DEFAULTS = [
    ("revision chat_template dataset eval_dataset columns max_examples max_eval_examples max_length adapter", None),
    ("max_steps max_memory max_host_memory offload_dir save_steps eval_steps hub_model_id", None),
    ("trust_remote_code freeze_experts use_rslora use_dora overwrite profile", False),
    ("strategy devices dtype micro_batch_tokens sample_replies", "auto"),
    ("eval_fraction lora_dropout weight_decay", 0),
    ("new_tokens report_to", []),
    ("lora_r batch_size", 16),
    ("max_grad_norm num_train_epochs", 1),
    *{"lora_alpha": 32, "learning_rate": 2e-4, "warmup_steps": 0.03, "seed": 42, "save_total_limit": 2}.items(),
    *{"lr_scheduler_type": "cosine", "optimizer": "adamw", "quantization": "none", "output_dir": "out"}.items(),
    ("target_modules", ["all-linear"]),
]
CHOICES = {
    "strategy": "auto single ddp fsdp device_map offload",
    "dtype": "auto bf16 fp16 fp32",
    "quantization": "none int8 fp8 nf4",
    "lr_scheduler_type": "cosine linear constant",
    "optimizer": "adamw adamw_8bit",
    "report_to": "tensorboard wandb mlflow",
}


def test_exports():
    assert issubclass(loratune.InputError, ValueError) and issubclass(loratune.errors.Stopped, loratune.RunError)
    assert {"FineTuner", "InputError", "LoratuneError", "RunError"} <= set(loratune.__all__)


@pytest.mark.parametrize("name", METHODS)
def test_arguments_keep_their_names_and_order(name):
    expected = METHODS[name].split()
    assert list(inspect.signature(getattr(FineTuner, name)).parameters)[: len(expected)] == expected


def test_sampling_options():
    defaults = dict(max_new_tokens=256, temperature=0, top_p=1, top_k=0, repetition_penalty=1, seed=None)
    assert defaults.items() <= asdict(Sampling()).items()


@pytest.mark.parametrize("verb", COMMANDS)
def test_commands(verb):
    names = [name for each in typer.main.get_command(app).commands[verb].params for name in each.opts]
    assert [name for name in names if name in COMMANDS[verb].split()] == COMMANDS[verb].split()


def test_config_keys():
    defaults, config = {key: value for keys, value in DEFAULTS for key in keys.split()}, dict(FineTuner("m").config)
    assert defaults.items() <= config.items()
    for key, values in CHOICES.items():
        for value in values.split():
            assert value in getattr(FineTuner("m", **{key: value}).config, key)


def test_output_fields(tiny, tmp_path):
    tuner = FineTuner(tiny.model, output_dir=tmp_path)
    result = tuner.train(tiny.rows, tiny.rows)
    step = "step loss grad_norm learning_rate tokens target_tokens seconds peak_memory_bytes"
    plan = "format strategy processes device_bytes host_bytes disk_bytes micro_batch_tokens reason"
    files = "adapter_config.json adapter_model.safetensors README.md loratune.yaml report.html run.json checkpoints"
    for names, found in [
        (step, lines(tmp_path)[0]),
        ("step eval_loss", lines(tmp_path, "eval_loss")[0]),
        (f"{step} eval_loss best_step best_eval_loss best_checkpoint", result.metrics),
        (plan, json.loads((tmp_path / "plan.json").read_text())),
        (plan.removeprefix("format"), dir(tuner.plan())),
        (files, [path.name for path in result.output_dir.iterdir()]),
        ("eval_loss perplexity base_eval_loss base_perplexity", tuner.evaluate(tiny.rows, compare=True)),
    ]:
        assert set(names.split()) <= set(found)
