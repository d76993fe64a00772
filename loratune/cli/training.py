"""The verbs that take a config: `train`, `plan` and `preview`."""

import json
import signal
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loratune.cli.arguments import AsJson, ConfigFile, Overrides, from_config
from loratune.errors import Stopped
from loratune.runs.history import read_samples
from loratune.system.terminal import log, printable

if TYPE_CHECKING:
    from loratune.config import Config


def _best_figure(config: "Config", metrics: dict[str, Any]) -> str:
    """What the best checkpoint was chosen by, and its value."""
    if "best_metric" in metrics:
        return f"{config.metric_for_best_model} {metrics['best_metric']:.4f}"
    if config.rewards:
        return f"evaluation reward {0 - metrics['best_eval_loss']:.4f}"
    return f"evaluation loss {metrics['best_eval_loss']:.4f}"


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train an adapter. Running the same command again resumes."""
    try:
        tuner = from_config(config, overrides)
        result = tuner.train()
    except KeyboardInterrupt as interrupt:
        raise Stopped(str(interrupt) or "Stopped at once. Run it again to go on.", signal.SIGINT) from None
    for sample in read_samples(result.output_dir)[:1]:
        log.info(f"\nPrompt: {sample.prompt[-300:]}\nBefore: {sample.before}\nAfter:  {sample.after}\n")
    best = result.metrics.get("best_checkpoint")
    if best:
        log.info(f"The best checkpoint is {best}, with {_best_figure(tuner.config, result.metrics)}.")
    log.info(f"The adapter is in {result.output_dir}, with report.html beside it.")


def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    gpus: Annotated[str | None, typer.Option(help="Plan for other cards, as in 4xRTX4090 or 4x40GB.")] = None,
    ram: Annotated[str | None, typer.Option(help="Plan for other host memory, as in 64GB.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the placement, its memory, and why the others lost. Reads no weights."""
    chosen = from_config(config, overrides).plan(gpus, ram)
    print(json.dumps(chosen.to_dict()) if as_json else printable(repr(chosen)))


def preview(
    config: ConfigFile,
    overrides: Overrides = None,
    limit: Annotated[int | None, typer.Option(min=0, help="How many examples to show.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show exactly which tokens are trained. Reads no weights."""
    settings = from_config(config, overrides).config
    from loratune.cli.preview import show_preview
    from loratune.operations.preparation import Preparation

    prepared = Preparation(settings)
    show_preview(*prepared.examples(), prepared.tokenizer, limit, as_json)
