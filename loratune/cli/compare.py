"""`loratune compare`: several runs side by side."""

import json
from pathlib import Path
from typing import Annotated

import typer

from loratune.cli.arguments import AsJson
from loratune.system.terminal import log, printable

_MOST_RUNS_ACROSS = 4  # more runs get a line each
_WIDEST_CELL = 48


def _cell(text: str) -> str:
    """On one line. A long one loses its middle, since paths and names tend to differ at an end."""
    text = " ".join(printable(text).split())
    if len(text) <= _WIDEST_CELL:
        return text
    kept = (_WIDEST_CELL - len("...")) // 2
    return f"{text[:kept]}...{text[-kept:]}"


def _table(names: list[str], rows: dict[str, list[str]]) -> str:
    grid = [[_cell(text) for text in (title, *cells)] for title, cells in [("", names), *rows.items()]]
    if len(names) > _MOST_RUNS_ACROSS:
        grid = [list(column) for column in zip(*grid, strict=True)]
    title_width, *widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    lines = []
    for title, *cells in grid:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join([title.ljust(title_width), *aligned]))
    return "\n".join(lines)


def compare(
    run_dirs: Annotated[list[str], typer.Argument(metavar="RUN_DIR ...", help="Runs, by their output_dir.")],
    as_json: AsJson = False,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Also write a page of overlaid curves.")] = None,
) -> None:
    """Show the keys in which runs differ, beside their final and best metrics."""
    from loratune.report.compare import compare_runs
    from loratune.report.compare_page import write_page

    comparison = compare_runs(run_dirs)
    if html is not None:
        write_page(comparison, Path(html).expanduser())
        log.info(f"The page is {html}.")
    for warning in comparison.warnings:
        log.warning(warning)
    if as_json:
        print(json.dumps(comparison.to_dict()))
        return
    names = [run.name for run in comparison.runs]
    print(_table(names, comparison.setting_rows() | comparison.result_rows()))
    if comparison.verdict:
        print(f"\n{printable(comparison.verdict)}")
