"""The command line. Verbs import torch only when they run, so that --help answers at once."""

import sys

import typer

from loratune.cli import training, using
from loratune.cli.arguments import AsJson
from loratune.cli.compare import compare
from loratune.cli.init import init
from loratune.errors import InputError, LoratuneError, Stopped
from loratune.system.terminal import printable

app = typer.Typer(
    help="LoRA fine-tuning that picks one placement for you.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(training.train)
app.command()(training.plan)
app.command()(training.preview)
app.command("eval")(using.evaluate)
app.command()(using.generate)
app.command()(using.merge)
app.command()(using.export)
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
