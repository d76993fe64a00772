"""The verbs that take a run: `eval`, `generate`, `merge` and `export`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from loratune.cli.arguments import AsJson, Overrides, RunDir, from_run, split_overrides
from loratune.cli.chat import chat
from loratune.errors import InputError
from loratune.system.terminal import log, printable

OutDir = Annotated[str, typer.Argument(metavar="OUT_DIR")]


def _beside_base(results: dict[str, float]) -> str:
    """A table of the figures that the base model has too."""
    names = [name for name in results if f"base_{name}" in results]
    width = max(map(len, names)) + 1
    lines = [f"{'':<{width}}{'base':>12}{'tuned':>12}"]
    for name in names:
        form = ">12" if isinstance(results[name], int) else ">12.4f"
        lines.append(f"{name:<{width}}{results['base_' + name]:{form}}{results[name]:{form}}")
    return printable("\n".join(lines))


def evaluate(
    run_dir: RunDir,
    dataset: Annotated[str | None, typer.Argument(help="By default the run's own evaluation set.")] = None,
    overrides: Overrides = None,
    generate: Annotated[bool, typer.Option("--generate", help="Add exact match, and write the predictions.")] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The limit on a reply. By default 256, or twice the data's longest.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate the tuned model beside its base."""
    dataset, overrides = split_overrides(dataset, overrides)
    tuner = from_run(run_dir, overrides)
    with redirect_stdout(sys.stderr):  # the functions of `rewards` and `metrics` may print
        results = tuner.evaluate(dataset, generate, compare=True, max_new_tokens=max_new_tokens)
    print(json.dumps(results) if as_json else _beside_base(results))


def _refuse_training_keys(overrides: list[str]) -> None:
    """These config keys are named as options of a reply are, and would not change it."""
    for override in overrides:
        key = override.partition("=")[0]
        if key in ("max_new_tokens", "temperature"):
            raise InputError(f"To set that for this reply, write --{key.replace('_', '-')}, not `{override}`.")


def generate(
    run_dir: RunDir,
    prompt: Annotated[str | None, typer.Argument(help="With none, a chat in the terminal.")] = None,
    overrides: Overrides = None,
    max_new_tokens: int = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="End a reply before this text. It can be repeated.")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", min=1, help="How many replies to sample.")] = None,
    as_json: AsJson = False,
) -> None:
    """Reply with the tuned model."""
    options: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": stop,
    }
    prompt, overrides = split_overrides(prompt, overrides)
    if prompt is None and (as_json or (n or 1) > 1):
        raise InputError("A chat shows one reply at a time, as text. Give a PROMPT, or leave out --n and --json.")
    _refuse_training_keys(overrides)
    tuner = from_run(run_dir, overrides)
    if prompt is None:
        chat(tuner, tuner.continues_text, **options)
        return
    replies = tuner.generate(prompt, n=n or 1, **options)
    print(json.dumps(replies) if as_json else printable("\n---\n".join(replies)))


def merge(run_dir: RunDir, out_dir: OutDir, overrides: Overrides = None) -> None:
    """Write the base model with the adapter added in."""
    merged = from_run(run_dir, overrides).merge(out_dir)
    log.info(f"The merged model is in {merged}.")


def export(
    run_dir: RunDir,
    out_dir: OutDir,
    overrides: Overrides = None,
    base: Annotated[str | None, typer.Option(help="The base model's GGUF file, or its name in Ollama.")] = None,
) -> None:
    """Write a GGUF adapter and an Ollama Modelfile, and print how to serve them. Reads no base weights."""
    from_run(run_dir, overrides).export(out_dir, base)
