"""The command line. Verbs import torch only when they run, so that --help answers at once."""

import json
import signal
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loratune.cli.compare import compare
from loratune.cli.export import export
from loratune.cli.init import init
from loratune.errors import InputError, LoratuneError, Stopped
from loratune.runs.history import read_samples
from loratune.system.terminal import log, printable

if TYPE_CHECKING:
    from loratune.tuner import FineTuner

app = typer.Typer(
    help="LoRA fine-tuning that picks one placement for you.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.")]
RunDir = Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run's output_dir, a checkpoint or an adapter.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", help="Config keys to override.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, to standard output.")]


def _tuner(config: str, overrides: list[str] | None) -> "FineTuner":
    from loratune.config import make_config, parse_overrides, read_yaml

    values = {**read_yaml(config), **parse_overrides(overrides or ())}
    make_config(values)  # a misspelt key need not wait for torch
    from loratune.tuner import FineTuner

    return FineTuner(**values)


def _opened(run_dir: str, overrides: list[str] | None) -> "FineTuner":
    from loratune.config import parse_overrides
    from loratune.tuner import FineTuner

    return FineTuner.load(run_dir, **parse_overrides(overrides or ()))


def _is_override(argument: str) -> bool:
    """An optional argument may be left out before key=value."""
    from loratune.config import Config

    return "=" in argument and argument.partition("=")[0] in Config.model_fields


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train an adapter. Running the same command again resumes."""
    try:
        tuner = _tuner(config, overrides)
        result = tuner.train()
    except KeyboardInterrupt as interrupt:
        raise Stopped(str(interrupt) or "Stopped at once. Run it again to go on.", signal.SIGINT) from None
    for sample in read_samples(result.output_dir)[:1]:
        log.info(f"\nPrompt: {sample.prompt[-300:]}\nBefore: {sample.before}\nAfter:  {sample.after}\n")
    best = result.metrics.get("best_checkpoint")
    if best:
        figure = f"evaluation loss {result.metrics['best_eval_loss']:.4f}"
        if "best_metric" in result.metrics:
            figure = f"{tuner.config.metric_for_best_model} {result.metrics['best_metric']:.4f}"
        elif tuner.config.rewards:
            figure = f"evaluation reward {0 - result.metrics['best_eval_loss']:.4f}"
        log.info(f"The best checkpoint is {best}, with {figure}.")
    log.info(f"The adapter is in {result.output_dir}, with report.html beside it.")


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    gpus: Annotated[str | None, typer.Option(help="Plan for other cards, as in 4xRTX4090 or 4x40GB.")] = None,
    ram: Annotated[str | None, typer.Option(help="Plan for other host memory, as in 64GB.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the placement, its memory, and why the others lost. Reads no weights."""
    chosen = _tuner(config, overrides).plan(gpus, ram)
    print(json.dumps(chosen.to_dict()) if as_json else printable(repr(chosen)))


@app.command()
def preview(
    config: ConfigFile,
    overrides: Overrides = None,
    limit: Annotated[int | None, typer.Option(min=0, help="How many examples to show.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show exactly which tokens are trained. Reads no weights."""
    settings = _tuner(config, overrides).config
    from loratune.cli.preview import show_preview
    from loratune.train.preparation import Preparation

    prepared = Preparation(settings)
    show_preview(*prepared.examples(), prepared.tokenizer, limit, as_json)


@app.command("eval")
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
    if dataset and _is_override(dataset):
        overrides = [dataset, *(overrides or ())]
        dataset = None
    results = _opened(run_dir, overrides).evaluate(dataset, generate, compare=True, max_new_tokens=max_new_tokens)
    if as_json:
        print(json.dumps(results))
        return
    names = [name for name in results if f"base_{name}" in results]
    width = max(map(len, names)) + 1
    print(f"{'':<{width}}{'base':>12}{'tuned':>12}")
    for name in names:
        form = ">12" if isinstance(results[name], int) else ">12.4f"
        print(f"{name:<{width}}{results['base_' + name]:{form}}{results[name]:{form}}")


@app.command()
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
    if prompt and _is_override(prompt):
        overrides = [prompt, *(overrides or ())]
        prompt = None
    if prompt is None and (as_json or (n or 1) > 1):
        raise InputError("A chat shows one reply at a time, as text. Give a PROMPT, or leave out --n and --json.")
    for override in overrides or ():
        key = override.partition("=")[0]
        if key in ("max_new_tokens", "temperature"):  # these config keys are training's
            raise InputError(f"To set that for this reply, write --{key.replace('_', '-')}, not `{override}`.")
    tuner = _opened(run_dir, overrides)
    if prompt is None:
        from loratune.cli.chat import chat

        chat(tuner, tuner.continues_text, **options)
        return
    replies = tuner.generate(prompt, n=n or 1, **options)
    print(json.dumps(replies) if as_json else printable("\n---\n".join(replies)))


@app.command()
def merge(
    run_dir: RunDir, out_dir: Annotated[str, typer.Argument(metavar="OUT_DIR")], overrides: Overrides = None
) -> None:
    """Write the base model with the adapter added in."""
    merged = _opened(run_dir, overrides).merge(out_dir)
    log.info(f"The merged model is in {merged}.")


app.command()(export)
app.command()(compare)
app.command()(init)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Say what is wrong with this machine, or that nothing is."""
    from loratune.cli.doctor import run_doctor

    raise typer.Exit(run_doctor(as_json))


def main() -> None:
    try:
        app(prog_name="loratune")
    except Stopped as stopped:
        print(printable(stopped), file=sys.stderr)
        sys.exit(128 + stopped.signal_number)
    except LoratuneError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
