"""What `export` writes beside the adapter, and what it prints."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from check_templates import templates
from jinja2 import Template as Jinja
from tokenizers.processors import TemplateProcessing
from typer.testing import CliRunner

from loratune import FineTuner, InputError
from loratune.cli import app
from loratune.config import make_config
from loratune.export.gguf.chat_layout import NotExpressible
from loratune.export.gguf.commands import Serving, serving_commands
from loratune.export.gguf.modelfile import modelfile
from tests.data.conftest import CHATML, byte_tokenizer, chat
from tests.reference import tiny_model

# The few actions of Go's templates that a Modelfile of ours has, in Jinja.
GO_AS_JINJA = {
    r"\$first :?= (\w+)": r"{% set state.first = \1 %}",
    r"range \$index, \$message := \.Messages": "{% for message in messages %}",
    r"\$last := eq \(len \(slice \$\.Messages \$index\)\) 1": "{% set state.last = loop.last %}",
    r'if eq \.Role ("\w+")': r"{% if message.role == \1 %}",
    r'else if eq \.Role ("\w+")': r"{% elif message.role == \1 %}",
    r"if \$\.System": "{% if system %}",
    r"if \$(first|last)": r"{% if state.\1 %}",
    r"else": "{% else %}",
    r"end": "{% endif %}",
    r"\.Content": "{{ message.content }}",
    r"\$\.System": "{{ system }}",
    r'("[^"]*")': r"{{ \1 }}",
}


def ollamas_prompt(text, messages):
    def translated(action):
        ((pattern, jinja),) = [pair for pair in GO_AS_JINJA.items() if re.fullmatch(pair[0], action[1])]
        return re.fullmatch(pattern, action[1]).expand(jinja)

    source = re.sub(r'(?:\s*\{\{-|\{\{) ("[^"]*"|.*?) \}\}', translated, text.split('"""')[1])
    source = "{% set state = namespace() %}" + source.removesuffix("{% endif %}") + "{% endfor %}"
    system = "".join(message["content"] for message in messages if message["role"] == "system")
    return Jinja(source).render(messages=messages, system=system)


def chats():
    for turns in (["a"], ["a", "b", "c"], ["a", "b", "c", "d", "e"]):
        yield chat(*turns)["messages"]
        yield [{"role": "system", "content": "Be brief."}, *chat(*turns)["messages"]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run whose base has since lost its weights."""
    folder = tmp_path_factory.mktemp("export")
    model = tiny_model(folder / "my model", num_hidden_layers=1)
    byte_tokenizer().save_pretrained(model)
    keys = dict(max_steps=1, lora_r=12, sample_replies=0, dtype="fp32", output_dir=folder / "run")
    FineTuner(model, **keys).train([chat("Hi", "Hello")])
    (folder / "my model/model.safetensors").unlink()
    return folder / "run"


def test_the_verb_needs_no_base_weights_and_prints_the_commands(run, tmp_path):
    result = CliRunner().invoke(app, ["export", str(run), str(tmp_path / "served")], catch_exceptions=False)
    assert {path.name for path in (tmp_path / "served").iterdir()} == {
        "adapter.gguf",
        "Modelfile",
        "chat_template.jinja",
        "generation_config.json",
    }
    assert (tmp_path / "served/chat_template.jinja").read_text() == CHATML
    lines = (tmp_path / "served/Modelfile").read_text().splitlines()
    assert lines[:2] == ['FROM "./base.gguf"', 'ADAPTER "./adapter.gguf"']
    assert lines[-1] == 'PARAMETER stop "<|im_end|>"'

    commands = {words[0]: words for line in result.stdout.splitlines() if (words := shlex.split(line, comments=True))}
    assert list(commands) == ["cd", "python", "llama-server", "ollama", "vllm"]
    assert commands["vllm"][2] == commands["python"][2] == str(run.parent / "my model")
    assert f"tuned={run} --max-lora-rank 16" in " ".join(commands["vllm"])
    assert commands["vllm"][-2:] == ["--generation-config", "."]
    ends = json.loads((tmp_path / "served/generation_config.json").read_text())["eos_token_id"]
    assert byte_tokenizer().convert_tokens_to_ids("<|im_end|>") in ends


def test_the_base_is_a_file_or_a_name(run, tmp_path, capsys):
    tuner = FineTuner.load(run)
    base = tmp_path / "my base.gguf"
    with pytest.raises(InputError, match="neither a file nor a name"):
        tuner.export(tmp_path / "a", base)
    base.touch()
    assert (tuner.export(tmp_path / "a", base) / "Modelfile").read_text().startswith(f'FROM "{base}"\n')
    assert f"--model '{base}'" in capsys.readouterr().out
    assert (tuner.export(tmp_path / "b", "llama3.1:8b") / "Modelfile").read_text().startswith('FROM "llama3.1:8b"\n')

    two_lines = tmp_path / "base\nSYSTEM other"
    two_lines.touch()
    with pytest.raises(InputError, match="control character"):
        tuner.export(tmp_path / "c", two_lines)
    assert not (tmp_path / "c").exists()


def test_nothing_of_the_users_is_replaced(run, tmp_path):
    (tmp_path / "Modelfile").write_text("mine")
    with pytest.raises(InputError, match="holds Modelfile already"):
        FineTuner.load(run).export(tmp_path)
    with pytest.raises(InputError, match="is a file"):
        FineTuner.load(run).export(tmp_path / "Modelfile/inside")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "qwen2_5", "qwen3", "gemma3", "phi3", "mistral", "mistral_v2"])
def test_ollamas_prompt_is_the_chat_templates(name):
    tokenizer = byte_tokenizer(templates()[name].read_text())
    text = modelfile("base", "adapter", tokenizer)
    for messages in chats():
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert ollamas_prompt(text, messages) == expected


def test_ollama_is_left_to_add_the_start_token():
    tokenizer = byte_tokenizer("{{ bos_token }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    start = [(tokenizer.bos_token, tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{tokenizer.bos_token} $A", special_tokens=start)
    assert ollamas_prompt(modelfile("base", "adapter", tokenizer), chat("a")["messages"]) == "a<|im_end|>"


def test_plain_text_is_not_wrapped_in_a_chat():
    assert modelfile("base", "adapter", byte_tokenizer(), plain_text=True).endswith('TEMPLATE "{{ .Prompt }}"\n')


def test_a_templates_text_stays_text():
    awkward = '"""\nSYSTEM other\n{{ .Prompt }} \\n \x1b \u2028 é"'
    tokenizer = byte_tokenizer("{{ " + ascii(awkward) + " }}" + CHATML)
    text = modelfile("base", "adapter", tokenizer)
    assert text.count('"""') == 2 and all(line.isprintable() for line in text.split("\n"))
    assert re.findall(r"(?m)^\w+", text) == ["FROM", "ADAPTER", "TEMPLATE", "PARAMETER"]
    assert ollamas_prompt(text, chat("a")["messages"]).startswith(awkward + "<|im_start|>user")


def test_a_template_that_go_cannot_follow_gets_no_modelfile(run, tmp_path, said, capsys):
    numbered = CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index }}")
    with pytest.raises(NotExpressible):
        modelfile("base", "adapter", byte_tokenizer(numbered))
    shutil.copytree(run, tmp_path / "run")
    (tmp_path / "run/chat_template.jinja").write_text(numbered)
    served = FineTuner.load(tmp_path / "run").export(tmp_path / "served")
    assert (served / "adapter.gguf").exists() and not (served / "Modelfile").exists()
    assert "No Modelfile" in said.text and "ollama" not in capsys.readouterr().out


def test_names_in_commands_stay_single_words():
    awkward = "a b'; $(date) `date`,x=y"
    config = make_config({"model": "owner/name", "revision": awkward})
    path = Path("/", awkward)
    text = serving_commands(Serving(config, path, path, 8, path, True, True, [awkward]))
    cd, llama_cpp, _, vllm = [words for line in text.splitlines() if (words := shlex.split(line, comments=True))]
    assert cd == ["cd", str(path)]
    assert llama_cpp[2] == str(path) and llama_cpp[-2:] == ["--reverse-prompt", awkward]
    assert vllm[3] == f"--revision={awkward}" and f'{{"name": "tuned", "path": "{path}"}}' in vllm
