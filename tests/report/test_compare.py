"""`loratune compare`, on copies of a stored run with other settings and metrics."""

import json
import re
import subprocess
import sys
from html import unescape
from pathlib import Path

import pytest
from typer.testing import CliRunner

from loratune import InputError
from loratune.cli import app

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/format_1/run"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_run(name, eval_losses, rows="aaaaaaaa", finished=True, **config):
    record = json.loads((STORED / "run.json").read_text())
    record["config"] |= {"output_dir": name, **config}
    record["contents"]["evaluation data"] = rows
    record |= {"finished": finished, "total_steps": 3}
    lines = []
    for step, eval_loss in enumerate(eval_losses, 1):
        lines.append({"step": step, "loss": 4 - step, "tokens": 100, "seconds": 0.5, "learning_rate": 1e-4})
        if eval_loss is not None:
            lines.append({"step": step, "eval_loss": eval_loss})
    Path(name).mkdir()
    Path(name, "run.json").write_text(json.dumps(record))
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


def compare(*arguments):
    return CliRunner().invoke(app, ["compare", *arguments], catch_exceptions=False).stdout


def table(text):
    return [re.split(r"\s{2,}", line) for line in text.split("\n\n")[0].splitlines()]


def test_the_table_and_the_json(said):
    overfit = make_run("overfit", [2.0, 1.25, 1.75], lora_r=64, learning_rate=0.01)
    steady = make_run("steady", [2.5, 2.0, 1.5], lora_r=8, learning_rate=0.01)
    text = compare(overfit, steady)
    assert table(text)[:7] == [
        ["", "overfit", "steady"],
        ["lora_r", "64", "8"],
        ["steps", "3", "3"],
        ["final loss", "1.0000", "1.0000"],
        ["final eval_loss", "1.7500", "1.5000"],
        ["best eval_loss", "1.2500", "1.5000"],
        ["best step", "2", "3"],
    ]
    assert text.endswith("1.2500, in overfit at step 2.\n") and said.text == ""

    values = json.loads(compare(overfit, steady, "--json"))
    assert (values["differing_keys"], values["best_run"], values["same_evaluation"]) == (["lora_r"], "overfit", True)
    first = values["runs"][0]
    assert (first["config"], first["final"]) == ({"lora_r": 64}, {"loss": 1, "eval_loss": 1.75})
    assert (first["best_eval_loss"], first["best_step"], first["tokens_per_second"]) == (1.25, 2, 200)


def test_runs_evaluated_on_other_rows_have_no_winner(said):
    names = [make_run("a", [2.0]), make_run("b", [1.0], rows="bbbbbbbb"), make_run("c", [3.0])]
    text = compare(*names)
    assert "different rows" in said.text and "(a, c | b)" in said.text and "lowest" not in text
    assert ["evaluation tokens", "aaaaaa", "bbbbbb", "aaaaaa"] in table(text)
    assert json.loads(compare(*names, "--json"))["best_run"] is None


def test_runs_with_other_losses_have_no_winner(said):
    text = compare(make_run("a", [2.0], beta=0.1), make_run("b", [1.0], beta=0.5))
    assert "differ in beta" in said.text and "lowest" not in text


def test_a_limit_on_the_replies_that_metrics_score_leaves_losses_comparable(said):
    text = compare(make_run("a", [2.0], max_new_tokens=8), make_run("b", [1.0], max_new_tokens=64))
    assert text.endswith("1.0000, in b at step 1.\n") and said.text == ""


def test_runs_that_are_unfinished_unevaluated_or_torn(said):
    names = [make_run("new", [], finished=False), make_run("torn", [float("nan"), 2.0], finished=False)]
    names.append(make_run("blind", [None] * 3, rows=None))
    with Path("torn/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    rows = table(compare(*names, "--html", "page.html"))
    assert ["steps", "0 of 3", "2 of 3", "3"] in rows and ["best eval_loss", "-", "2.0000", "-"] in rows
    assert "no evaluation of new, blind" in said.text and "different rows" not in said.text
    assert "NaN" not in compare(*names, "--json")


def test_many_runs_get_a_line_and_a_colour_each():
    names = [make_run(f"run{seed}", [2.0, 1.0], seed=seed) for seed in range(10)]
    assert [row[:2] for row in table(compare(*names, "--html", "page.html"))[1:]] == [[n, n[3:]] for n in names]
    first_plot = Path("page.html").read_text().split("<svg")[1]
    assert len(set(re.findall(r'<polyline[^>]*stroke="([^"]*)"', first_plot))) == 10


def test_names_and_values_stay_text():
    awkward = '<img src=x onerror="alert(1)">\x1b[31m'
    text = compare(make_run(awkward, [1.0], revision=awkward), make_run("b", [2.0]), "--html", "page.html")
    page = Path("page.html").read_text()
    assert "\x1b" not in text + page and "<img" not in page
    assert awkward.replace("\x1b", "\\x1b") in unescape(page)


def test_only_an_earlier_page_is_replaced():
    run = make_run("a", [1.0])
    compare(run, "--html", "page.html")
    compare(run, make_run("second", [1.0]), "--html", "page.html")
    assert "second" in Path("page.html").read_text()
    with pytest.raises(InputError, match="not a comparison page"):
        compare(run, "--html", "a/run.json")
    with pytest.raises(InputError, match="absent is not a loratune run"):
        compare(run, "absent")


def test_a_format_1_run_is_compared_without_torch():
    program = (
        "import sys; from loratune.cli.compare import compare; compare(sys.argv[1:]); print('torch' in sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", program, STORED], cwd=ROOT, capture_output=True, text=True)
    assert "final loss" in shown.stdout and shown.stdout.endswith("False\n")
