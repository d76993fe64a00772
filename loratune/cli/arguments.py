"""The arguments that several verbs take, and the tuner that they stand for."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from loratune.tuner import FineTuner

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.")]
RunDir = Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run's output_dir, a checkpoint or an adapter.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", help="Config keys to override.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, to standard output.")]


def from_config(config: str, overrides: list[str] | None) -> "FineTuner":
    from loratune.config import make_config, parse_overrides, read_yaml

    values = {**read_yaml(config), **parse_overrides(overrides or ())}
    make_config(values)  # a misspelt key need not wait for torch
    from loratune.tuner import FineTuner

    return FineTuner(**values)


def from_run(run_dir: str, overrides: list[str] | None) -> "FineTuner":
    from loratune.config import parse_overrides
    from loratune.tuner import FineTuner

    return FineTuner.load(run_dir, **parse_overrides(overrides or ()))


def split_overrides(optional: str | None, overrides: list[str] | None) -> tuple[str | None, list[str]]:
    """An optional argument may be left out before key=value. The first override then arrives in its place."""
    from loratune.config import Config

    key, equals, _ = (optional or "").partition("=")
    if optional and equals and key in Config.model_fields:
        return None, [optional, *(overrides or ())]
    return optional, overrides or []
