"""Evaluations, replies and merges use the weights that the user means, and say which those are."""

import json
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pandas
import pytest
import torch
from huggingface_hub.errors import RemoteEntryNotFoundError

from loratune import FineTuner, InputError
from loratune.generate.replies import ReplyGenerator
from loratune.system.terminal import printable
from tests.reference import moved_adapter, plain_model, write_rows
from tests.runs.conftest import (
    ROWS,
    TOKENIZER,
    loss_of,
    peft_loss,
    peft_model,
    peft_reply,
    prompt_ids,
    stop_at,
    train_until,
    tuner,
)
from tests.steering import adapter_bytes, lines

pytestmark = pytest.mark.usefixtures("project")
STEP_2 = "out/checkpoints/step-2"


@torch.no_grad()
def assert_merged_from(folder, adapter):
    ids = torch.tensor([prompt_ids("3 and 1?")])
    torch.testing.assert_close(plain_model(folder)(ids).logits, peft_model(adapter)(ids).logits, atol=1e-4, rtol=0)


@pytest.fixture
def prompts_seen(monkeypatch):
    """The text of each prompt that reaches the model."""
    seen = []
    replies = ReplyGenerator.replies

    def spy(self, prompts, *args, **kwargs):
        seen.extend(self._tokenizer.decode(prompt) for prompt in prompts)
        return replies(self, prompts, *args, **kwargs)

    monkeypatch.setattr(ReplyGenerator, "replies", spy)
    return seen


@pytest.mark.parametrize(
    ("name", "overrides", "meant"),
    [
        ("out", [], "out"),
        ("out", [f"adapter={STEP_2}"], STEP_2),
        (STEP_2, [], STEP_2),
        ("plain", [], "plain"),
        ("out", ["adapter=plain"], "plain"),
    ],
)
def test_each_verb_uses_the_adapter_that_is_named(cli, project, name, overrides, meant):
    moved_adapter("plain", "model")
    overrides = [*overrides, "dtype=fp32"]
    evaluated = cli("eval", name, "rows.jsonl", *overrides, "--json")
    assert json.loads(evaluated.out)["eval_loss"] == peft_loss(meant) != json.loads(evaluated.out)["base_eval_loss"]
    replied = cli("generate", name, "3 and 1?", *overrides, "--max-new-tokens", 6)
    assert replied.out == printable(peft_reply(meant, prompt_ids("3 and 1?")).strip()) + "\n"
    merged = cli("merge", name, "merged", *overrides)
    assert_merged_from("merged", meant)
    step = {"out": ", after step 4", STEP_2: ", after step 2", "plain": ""}[meant]
    for output in (evaluated, replied, merged):
        assert f"the adapter {project / meant}{step}" in output.err


@pytest.mark.parametrize("verb", [("eval", "out", "rows.jsonl"), ("generate", "out", "hi"), ("merge", "out", "merged")])
def test_a_missing_adapter_is_bad_input(cli, verb):
    assert "step-9 does not exist" in cli(*verb, "adapter=out/checkpoints/step-9", status=2).err


def test_a_hub_adapter_opens(monkeypatch):
    moved_adapter("download", "model")

    def download(name, filename, revision=None):
        if name == "me/adapter" and Path("download", filename).exists():
            return str(Path("download", filename).absolute())
        raise RemoteEntryNotFoundError(filename, response=Mock(headers={}))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert loss_of(FineTuner.load("me/adapter", dtype="fp32")) == peft_loss("download")


def test_an_adapter_that_names_no_base_needs_one():
    moved_adapter("plain", "model")
    path = Path("plain/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": None}))
    with pytest.raises(InputError, match="model="):
        FineTuner.load("plain")
    assert loss_of(FineTuner.load("plain", model="model", dtype="fp32")) == peft_loss("plain")


def test_an_unfinished_run_names_its_checkpoint_which_resumes():
    train_until(2, output_dir="stopped")
    with pytest.raises(InputError, match="has not finished.*step-2"):
        FineTuner.load("stopped")
    FineTuner.load("stopped/checkpoints/step-2").train()
    assert adapter_bytes("stopped") == adapter_bytes("out")


def raise_keyboard_interrupt(line):
    if line["step"] == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("interrupt", [stop_at(2, signal.SIGINT), raise_keyboard_interrupt])
def test_after_an_interrupt_the_latest_weights_answer(said, interrupt):
    interrupted = tuner(output_dir="stopped", save_steps=None)
    with pytest.raises(KeyboardInterrupt):
        interrupted.train(on_step=interrupt)
    assert loss_of(interrupted) == peft_loss(STEP_2)
    assert interrupted.generate("hi", max_new_tokens=6) == peft_reply(STEP_2, prompt_ids("hi")).strip()
    assert said.text.count("step-2, after step 2") == 2


def test_weights_that_were_never_saved_are_not_taken_for_the_base_model():
    lost = tuner(output_dir="stopped", save_steps=None)
    with pytest.raises(KeyboardInterrupt):
        lost.train(on_step=lambda line: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(InputError, match="left no checkpoint"):
        loss_of(lost)


@pytest.mark.parametrize("keys", [{}, {"strategy": "offload"}, {"strategy": "fsdp", "devices": 2}], ids=str)
def test_on_step_gets_the_weights_of_its_step(said, keys):
    training = tuner(output_dir="watched", **keys)
    answers = {}

    def on_step(line):
        pieces = []
        reply = training.generate("hi", on_text=pieces.append, max_new_tokens=6)
        answers[line["step"]] = loss_of(training), reply, "".join(pieces)
        if line["step"] == 2:
            training.merge("merged")
            with pytest.raises(InputError, match="Shorten it"):
                training.generate("a" * 5000)

    training.train(on_step=on_step)
    for step in (2, 3, 4):
        checkpoint = f"watched/checkpoints/step-{step}"
        reply = peft_reply(checkpoint, prompt_ids("hi")).strip()
        assert answers[step] == (peft_loss(checkpoint), reply, reply)
    assert_merged_from("merged", "watched/checkpoints/step-2")
    assert "in training, after step 3" in said.text
    assert loss_of(training) == peft_loss("out"), "watching must not change the training"


@pytest.mark.parametrize("name", ["out", STEP_2])
def test_training_goes_on_from_a_loaded_adapter(name):
    FineTuner.load(name, output_dir="more", batch_size=8, max_steps=1).train("rows.jsonl")
    assert lines("more")[0]["loss"] == peft_loss(name)


def test_a_loaded_run_can_be_extended_in_place():
    assert FineTuner.load("out", max_steps=5).train().metrics["step"] == 5
    assert len(lines("out")) == 5


def test_another_runs_adapter_is_never_taken_for_ones_own():
    first = tuner()
    first.train()
    replying = FineTuner.load("out")
    reply = replying.generate("hi", max_new_tokens=6)
    about_to_train = FineTuner.load("out", output_dir="more")
    tuner(seed=1, overwrite=True).train()
    for use in (lambda: loss_of(first), lambda: first.generate("hi"), lambda: first.merge("m"), about_to_train.train):
        with pytest.raises(InputError, match="has since been replaced"):
            use()
    assert replying.generate("hi", max_new_tokens=6) == reply


def test_the_first_adapter_is_compared_by_content(project):
    shutil.copytree(STEP_2, "start")
    train_until(1, adapter="start", output_dir="next")
    Path("start").rename("renamed")
    train_until(2, adapter=project / "renamed", output_dir="next")
    assert len(lines("next")) == 2
    shutil.copy("out/adapter_model.safetensors", "renamed")
    with pytest.raises(InputError, match="the content of the adapter"):
        tuner(adapter=project / "renamed", output_dir="next").train()


def test_held_out_rows_are_the_same_or_refused(cli):
    result = tuner(output_dir="split", eval_fraction=0.25).train()
    assert json.loads(cli("eval", "split", "--json").out)["eval_loss"] == pytest.approx(result.metrics["eval_loss"])
    assert "on 1 example." in cli("eval", "split", "max_eval_examples=1").err
    for arguments in (("split", "seed=1"), ("split", "eval_fraction=0.5"), ("out", "eval_fraction=0.25")):
        assert "scored as held out" in cli("eval", *arguments, status=2).err
    write_rows("rows.jsonl", [{"prompt": "new", "completion": "row"}, *ROWS])
    assert "scored as held out" in cli("eval", "split", status=2).err


def test_replies_are_whole_up_to_a_stated_limit_and_all_of_a_new_file_is_used(cli):
    tuner(output_dir="small", eval_fraction=0.25, max_eval_examples=1, max_steps=1, learning_rate=1e-6).train()
    output = cli("eval", "small", "rows.jsonl", "--generate", "--json", "--max-new-tokens", 40)
    rows = [json.loads(line) for line in Path("small/predictions.jsonl").read_text().splitlines()]
    assert len(rows) == 8 and "on 8 examples" in output.err and "limit of 40 tokens" in output.err
    assert rows[0]["prediction"] == peft_reply("small", prompt_ids(ROWS[0]["prompt"]), 40).strip()
    assert json.loads(output.out)["cut_replies"] == sum(row["cut"] for row in rows) > 0
    assert "limit of 256 tokens" in cli("eval", "small", "--generate").err
    assert "on 3 examples" in cli("eval", "small", "rows.jsonl", "max_eval_examples=3").err


def test_after_plain_text_a_prompt_gets_no_template(prompts_seen):
    tuner(output_dir="text", dataset=[{"text": "once upon a time"}], max_steps=1).train()
    loaded = FineTuner.load("text")
    assert loaded.generate("once upon", max_new_tokens=6) == peft_reply("text", TOKENIZER.encode("once upon"))
    loaded.generate([{"role": "user", "content": "hi"}], max_new_tokens=1)
    assert prompts_seen == ["once upon", TOKENIZER.decode(prompt_ids("hi"))]


def test_a_series_is_a_list_of_prompts():
    loaded = FineTuner.load("out")
    table = pandas.DataFrame({"question": ["hi", "3 and 1?"]}, index=[7, 5])
    assert loaded.generate(table["question"], max_new_tokens=4) == loaded.generate(["hi", "3 and 1?"], max_new_tokens=4)
    with pytest.raises(InputError, match="pass one column"):
        loaded.generate(table)
    with pytest.raises(InputError, match="Prompt 2 of 2 is nan"):
        loaded.generate(pandas.Series(["hi", float("nan")]))


TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<turn>{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<turn>{% endif %}"
)


def test_a_runs_template_and_tokens_go_with_its_checkpoints_and_into_the_next_run(prompts_seen):
    Path("turns.jinja").write_text("{{ 'think' if think else 'quick' }}" + TEMPLATE)
    keys = dict(chat_template="turns.jinja", chat_template_kwargs={"think": True}, new_tokens=["<turn>"])
    first = tuner(output_dir="first", max_steps=1, **keys)
    first.train()
    Path("turns.jinja").unlink()
    tuner(adapter="first", output_dir="second", max_steps=1, batch_size=8).train()
    assert lines("second")[0]["loss"] == pytest.approx(loss_of(first), rel=1e-5)

    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
    FineTuner.load("first/checkpoints/step-1").generate("hi", max_new_tokens=1)
    FineTuner.load("out", adapter="second").generate("hi", max_new_tokens=1, tools=[tool])
    FineTuner.load("second").generate("hi", max_new_tokens=1, chat_template_kwargs={"think": False})
    assert prompts_seen == [f"{start}<turn>hi<|im_end|><turn>" for start in ("think", "think[add]", "quick")]


def test_an_evaluation_does_not_vouch_for_a_later_reply():
    loaded = FineTuner.load("out")
    loss_of(loaded)
    tuner(overwrite=True, seed=1, max_steps=1).train()
    with pytest.raises(InputError, match="has since been replaced"):
        loaded.generate("hi", max_new_tokens=1)


def test_the_next_run_takes_the_saved_template_and_not_the_repository():
    Path("turns.jinja").write_text(TEMPLATE)
    tuner(chat_template="turns.jinja", output_dir="first", max_steps=1).train()
    Path("turns.jinja").unlink()
    settings = Path("first/loratune.yaml")
    settings.write_text(settings.read_text().replace("hub_model_id: null", "hub_model_id: me/first"))

    # The default `output_dir` holds a run with no template, which is nothing to this tuner.
    assert FineTuner("model", adapter="first").tokenizer.chat_template == TEMPLATE
    assert FineTuner.load("first").config.hub_model_id == "me/first"
    following = FineTuner.load("first", output_dir="more")
    assert following.config.hub_model_id is None
    following.train()
    assert Path("more/chat_template.jinja").read_text() == TEMPLATE
