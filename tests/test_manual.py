"""Every example in the README and docs/ is run or parsed, and every link and named file exists."""

import ast
import inspect
import json
import re
import shlex
from pathlib import Path

import pytest
import typer

from loratune import FineTuner, InputError
from loratune.cli import app
from loratune.config import Config, make_config, parse_overrides, read_yaml
from loratune.config.objectives import OBJECTIVES
from loratune.generate.sampling import Sampling
from tests.data.conftest import byte_tokenizer, chat
from tests.reference import tiny_model

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]}
each_page = pytest.mark.parametrize("page", PAGES)


def blocks(page, *languages):
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", PAGES[page].read_text())
    return [text for language, text in found if language in languages]


def spans(page):
    """Inline code, and the lines of shell examples."""
    prose = re.sub(r"(?ms)^```.*?^```", "", PAGES[page].read_text())
    inline = [" ".join(span.split()) for span in re.findall("`([^`]+)`", prose)]
    return inline + [line for block in blocks(page, "bash", "") for line in block.splitlines()]


def test_the_readmes_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks("README.md", "python")
    model = re.search(r'FineTuner\("(.*?)"', example)[1]  # a folder of that name stands in for the Hub's model
    byte_tokenizer().save_pretrained(tiny_model(tmp_path / model, num_hidden_layers=1))
    for name in ("chats", "valid"):
        Path(f"{name}.jsonl").write_text(json.dumps(chat(name, "It is on its way.")))
    exec(example, {})
    assert list(Path("merged").glob("*.safetensors"))


@each_page
def test_python_and_yaml_examples_fit_the_interface(page, tmp_path):
    calls = [
        node for text in blocks(page, "python") for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)
    ]
    for call in calls:
        name, keys = ast.unparse(call.func), {keyword.arg: None for keyword in call.keywords if keyword.arg}
        if name == "FineTuner":
            assert set(keys) <= set(Config.model_fields)
        elif name.startswith("tuner."):
            own = {key: None for key in keys if name != "tuner.generate" or not hasattr(Sampling, key)}
            inspect.signature(getattr(FineTuner, name.removeprefix("tuner."))).bind(None, *call.args, **own)
    for text in blocks(page, "yaml"):
        (tmp_path / "c.yaml").write_text(text)
        assert make_config({"model": "m"} | read_yaml(tmp_path / "c.yaml"))


@each_page
def test_commands_parse(page):
    for span in spans(page):
        if match := re.match(r"(?:.* -m )?loratune (\w+) (.*)", span):
            command = typer.main.get_command(app).commands[match[1]]
            words = shlex.split(re.sub(r"[][]| > .*", "", match[2]), comments=True)
            values = command.make_context(match[1], words).params
            assert make_config({"model": "m"} | parse_overrides(values.get("overrides") or ()))
        if match := re.search(
            r"(?:scripts/)?\b((?:benchmark|check_|count_|gpu_|random_|stress|sweep)\w*\.py)(.*)", span
        ):
            source = (ROOT / "scripts" / match[1]).read_text()
            assert [flag for flag in re.findall(r"--[\w-]+", match[2]) if f'"{flag}"' not in source] == []


@each_page
def test_links_and_files_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        text = (PAGES[page].parent / (target or page)).read_text()
        headings = [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in re.findall("(?m)^#+ (.*)", text)]
        assert not anchor or anchor in headings
    for span in spans(page):
        if re.fullmatch(r"\w+(/[\w-]+)+\.(py|sh)|configs/\S+", span):
            assert (ROOT / span).exists() or (ROOT / "loratune" / span).exists(), span


def test_the_readme_lists_every_page():
    assert set(re.findall(r"docs/([\w-]+\.md)", PAGES["README.md"].read_text())) == set(PAGES) - {
        "README.md",
        "CONTRIBUTING.md",
    }


def test_other_tools_keys_get_the_advice_that_the_manual_gives():
    rows = [line.split("|")[1:3] for line in PAGES["switching.md"].read_text().splitlines() if line.startswith("| `")]
    assert len(rows) > 15
    for theirs, ours in rows:
        for key in re.findall(r"`(\w+)`", theirs):
            expected = match[1] if (match := re.match(r" `(\w+)", ours)) else "Remove it"
            with pytest.raises(InputError, match=expected):
                FineTuner("m", **{key: 1})


def test_the_config_page_has_the_schemas_keys_and_defaults():
    rows = [line.split("|")[1:3] for line in PAGES["config.md"].read_text().splitlines() if line.startswith("| `")]
    assert {key for keys, _ in rows for key in re.findall(r"`(\w+)`", keys)} == set(Config.model_fields)
    defaults, checked = make_config({"model": "m"}), []
    for keys, shown in rows:
        for key, value in zip(re.findall(r"`(\w+)`", keys), shown.strip().split(", "), strict=False):
            if re.fullmatch(r"`.*`|[\d.e-]+|false", value) and key != "max_length":  # which depends on the model
                needed = {"rewards": "valid_json"} if key in OBJECTIVES["grpo"].keys else {}
                stated = make_config({"model": "m", **needed} | parse_overrides([f"{key}={value.strip('`')}"]))
                checked.append(getattr(stated, key) == getattr(defaults, key) or key)
    assert set(checked) == {True} and len(checked) > 20
