"""The functions of `rewards` and `metrics`: what they get, what they may return, and where they run."""

import asyncio
import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from loratune import FineTuner, InputError
from loratune.cli import app
from loratune.config import make_config
from loratune.errors import RunError
from loratune.objectives.rewards import shipped
from loratune.objectives.rewards.loading import load_functions
from loratune.objectives.rewards.scorer import TrainerState
from loratune.objectives.rewards.scores import Replies
from loratune.operations.preparation import Preparation
from loratune.operations.scoring import tried_scorer
from tests.data.conftest import chat
from tests.objectives import rollouts
from tests.objectives.formulas import TOKENIZER
from tests.reference import write_rows
from tests.steering import adapter_bytes, lines

QUICK = {"num_generations": 2, "max_new_tokens": 4, "dtype": "fp32", "learning_rate": 1e-2}
USER = {"role": "user", "content": "Hi"}
YES = {"role": "assistant", "content": "Yes"}
RENDERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return rollouts.sampler(tmp_path_factory.mktemp("rewards")).model


def scored(model, rows, functions, key="rewards", **keys):
    """The examples, and the scores of the reply " ok" to each. No weight is read."""
    prepared = Preparation(make_config({"model": model, "dataset": rows, key: functions, **keys}))
    examples, _ = prepared.examples()
    reply = TOKENIZER.encode(" ok<|im_end|>", add_special_tokens=False)
    replies = Replies(key, {index: [reply] for index in range(len(examples))})
    return examples, tried_scorer(key, prepared, examples).score(replies, TrainerState(3, 9))[0]


def arguments(model, rows, **keys):
    got = {}

    def spy(completions, **given):
        got.update(given, completions=completions)
        return [0] * len(completions)

    examples, _ = scored(model, rows, [spy], **keys)
    return TOKENIZER.decode(examples[0].input_ids), got


@pytest.mark.parametrize(
    ("row", "text", "prompt", "columns"),
    [
        ({"prompt": "Hi"}, RENDERED, "Hi", {}),
        ({"prompt": [USER], "text": "a", "tests": [1.5]}, RENDERED, [USER], {"text": "a", "tests": [1.5]}),
        ({"question": "Hi", "answer": 7}, RENDERED, "Hi", {"question": "Hi", "answer": 7, "expected": 7}),
        ({"prompt": [USER], "question": "Hi"}, RENDERED, [USER], {"question": "Hi"}),
        (chat("Hi", "Yes"), RENDERED, [USER], chat("Hi", "Yes") | {"expected": "Yes"}),
        ({"prompt": [USER], "completion": [YES]}, RENDERED, [USER], {"completion": [YES], "expected": "Yes"}),
        ({"prompt": RENDERED}, RENDERED, RENDERED, {}),
        ({"text": "Once"}, "Once", "Once", {"text": "Once"}),
    ],
)
def test_functions_get_what_trl_would_pass(model, row, text, prompt, columns):
    rendered, got = arguments(model, [row])
    assert rendered == text and got.pop("prompts") == [prompt]
    assert got.pop("completions") == [" ok" if isinstance(prompt, str) else [{"role": "assistant", "content": " ok"}]]
    assert got.pop("completion_ids")[0][-1] == TOKENIZER.eos_token_id and got.pop("trainer_state").global_step == 3
    assert callable(got.pop("log_metric")) and callable(got.pop("log_extra"))
    assert got == {name: [value] for name, value in columns.items()}


def test_metrics_get_the_reply_of_the_data_and_a_missing_column_is_none(model):
    _, got = arguments(model, [chat("Hi", "Yes") | {"topic": "a"}, chat("A", "B", "C", "D")], key="metrics")
    assert got["prompts"] == [[USER], chat("A", "B", "C")["messages"]]
    assert (got["expected"], got["topic"]) == (["Yes", "D"], ["a", None])


def test_an_answer_ends_where_a_reply_does_in_a_template_that_ends_turns_in_text(model):
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    _, got = arguments(model, [chat("Hi", "Yes")], key="metrics", chat_template=template)
    assert got["expected"] == ["Yes"]


def test_a_column_that_an_argument_hides_is_said(model, said):
    arguments(model, [{"prompts": "Hi", "completions": ["a"]}], columns={"prompt": "prompts"})
    assert "column `completions`" in said.text and "column `prompts`" not in said.text


def test_a_metric_that_applies_to_no_row_is_said(model, said):
    _, scores = scored(model, [chat("Hi", "Yes")], ["last_number", "exact_match"], key="metrics")
    assert scores.means() == {"exact_match": 0}
    assert "`last_number` returned None for every reply" in said.text and "`exact_match`" not in said.text


def test_a_linked_file_is_run_and_a_partials_arguments_are_part_of_its_code(tmp_path):
    (tmp_path / "blob").write_text("def score(completions, target=0): pass")
    (tmp_path / "linked.py").symlink_to("blob")
    (linked,) = load_functions("rewards", [f"{tmp_path}/linked.py:score"], [])
    bound = [partial(linked.call, object(), target=target) for target in (50, 50, 100)]
    first, again, other = (function.digest for function in load_functions("rewards", bound, []))
    assert first == again != other


def test_every_form_of_function_and_of_result(model):
    class Judge:
        async def __call__(self, completions, **_):
            await asyncio.sleep(0)
            return np.full(len(completions), 2)

    def scaled(completions, factor):
        return torch.ones(len(completions)) * factor

    def meddling(prompts, log_metric, **_):
        log_metric("messages", len(prompts[0]))
        prompts[0].append(USER)
        return (True for _ in prompts)

    functions = [Judge(), partial(scaled, factor=3), meddling, meddling, lambda prompts: [None] * len(prompts)]

    async def in_a_notebook():  # whose own event loop is running
        return scored(model, [{"prompt": [USER], "gold": "ok"}], [*functions, "exact_match:gold", "regex:^o.$"])[1]

    scores = asyncio.run(in_a_notebook())
    assert scores.means() == {"Judge": 2, "scaled": 3, "meddling": 1, "meddling_2": 1, "exact_match": 1, "regex": 1}
    assert scores.logged == {"messages": 1} and scores.totals([1, 1, 1, 1, 1, -1, 0.5]).tolist() == [6.5]


@pytest.mark.parametrize(
    ("reply", "answer", "score"),
    [
        ("So it is $1,250.00.", "2 * 625 = 1250\n#### 1250", 1),
        ("3, 4,5", 5, 1),
        ("10-3", "3", 1),
        ("It is -3", "3", 0),
        ("It is -$3", -3, 1),
        ("about .5", 0.5, 1),
        ("0.00001", 1e-5, 1),
        ("0", 0, 1),
        ("No idea", "3", 0),
        ("3", "three", None),
        ("3", None, None),
    ],
)
def test_last_number(reply, answer, score):
    assert shipped.last_number([[{"role": "assistant", "content": reply}]], [answer]) == [score]


def test_the_other_shipped_functions():
    assert shipped.exact_match([" 7\n", "7.", "true", "a"], [7, "7", True, None]) == [1, 0, 1, None]
    assert shipped.exact_match(["Yes", "Yes", '["a"]'], [[YES], json.dumps([YES]), ["a"]]) == [1, 1, 1]
    assert shipped.regex(["<a>\n</a>", "<a>"], "^<a>.*</a>$") == [1, 0]
    assert shipped.valid_json([' {"a": [1]}\n', "{'a': 1}", "NaN", "", "[" * 100_000]) == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"objective": "grpo"}, "Add `rewards`"),
        ({"objective": "dpo", "rewards": "valid_json"}, "`rewards` is for grpo"),
        ({"rewards": "org/reward-model"}, "names no function"),
        ({"rewards": [torch.nn.Linear(1, 1)]}, "Pass a function that calls it"),
        ({"rewards": "regex:("}, "not a regular expression"),
        ({"rewards": "valid_json, exact_match", "reward_weights": [1]}, "one weight for each"),
        ({"rewards": "valid_json", "num_generations": 1}, "greater than or equal to 2"),
        ({"rewards": "valid_json", "temperature": 0}, "greater than 0"),
        ({"objective": "dpo", "beta": 0}, "greater than 0 for dpo"),
        ({"objective": "sft", "max_new_tokens": 5}, "`max_new_tokens` is for grpo"),
        ({"temperature": 0.7}, "`temperature` is for grpo. Add `rewards`"),
        ({"reward_funcs": []}, "Write `rewards`"),
    ],
)
def test_configs_that_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        FineTuner("m", **keys)


async def exits(**_):
    exit(3)


def loss(completions):
    return [0] * len(completions)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rewards": lambda completions, gold: gold}, r"row 1, the reward function `lambda` raised TypeError.*'gold'"),
        ({"rewards": lambda **_: [1]}, "returned a list of length 1 for 8 completions"),
        ({"rewards": lambda **_: 1.0}, "returned 1.0, and not a list"),
        ({"rewards": lambda **_: [math.nan] * 8}, "returned nan"),
        ({"rewards": lambda **_: ["1"] * 8}, "returned '1'"),
        ({"rewards": lambda **_: exit(3)}, "raised SystemExit"),
        ({"rewards": exits}, "`exits` raised SystemExit"),
        ({"rewards": lambda completions: map(float, completions)}, "raised ValueError"),
        ({"rewards": "absent.py:score"}, "absent.py, which is not a file"),
        ({"rewards": "own.py:scor"}, "no such function. It has score"),
        ({"rewards": "broken.py:score"}, r"raised ModuleNotFoundError.*broken.py, line 2"),
        ({"rewards": "last_number:gold"}, "the column `gold`, and the data has only answer"),
        ({"rewards": "valid_json", "max_length": 8}, "its prompt has over 8 tokens"),
        ({"rewards": "valid_json", "max_new_tokens": 4096}, "4096 positions"),
        ({"rewards": "valid_json", "dataset": [{"a": "b"}]}, r"needs a column of prompts.*columns: \{prompt: a\}"),
        ({"metrics": "valid_json"}, "`metrics` needs data to evaluate on"),
        ({"metrics": loss, "eval_fraction": 0.5}, "called `loss`"),
        ({"metrics": lambda **_: [1], "eval_fraction": 0.5}, "the metric function `lambda` returned a list of length"),
        ({"metrics": "valid_json", "eval_fraction": 0.5, "metric_for_best_model": "x"}, "eval_loss, eval_valid_json"),
    ],
)
def test_faults_are_found_before_a_weight_is_read(model, tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Preparation, "weights", None)
    Path("own.py").write_text("def score(): pass")
    Path("broken.py").write_text("\nimport no_such_module")
    with pytest.raises(InputError, match=message):
        FineTuner(model, **{"dataset": [{"prompt": prompt, "answer": "1"} for prompt in "ab"]} | keys).train()
    assert not Path("out").exists()


def test_a_nan_in_a_run_names_its_row(model, tmp_path):
    def ratio(prompts):
        return [math.nan if prompt == "b" else 1 for prompt in prompts]

    with pytest.raises(RunError, match="On the list, row 2, the reward function `ratio` returned nan"):
        FineTuner(model, rewards=[ratio], output_dir=tmp_path, **QUICK).train([{"prompt": text} for text in "abc"])


def test_a_project_on_the_command_line(model, tmp_path, monkeypatch, said):
    def loratune(*words):
        return CliRunner().invoke(app, list(words), catch_exceptions=False).stdout

    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    ran = tmp_path / "ran"
    Path("grpo_neighbour.py").write_text("MODULUS = 7")
    Path("rewards.py").write_text(
        f"from grpo_neighbour import MODULUS\nopen({str(ran)!r}, 'w').close()\n"
        "def score(completion_ids, log_extra, **_):\n"
        "    print('This is no JSON.')\n"
        "    log_extra('note', ['<b>'] * len(completion_ids))\n"
        "    return [sum(ids) % MODULUS for ids in completion_ids]\n"
    )
    write_rows("rows.jsonl", [{"prompt": f"<script>{number}", "id": number} for number in range(6)])
    Path("c.yaml").write_text(loratune("init", model, "rows.jsonl"))
    keys = [f"{key}={value}" for key, value in QUICK.items()] + ["eval_fraction=0.3"]

    assert "id: 0" in loratune("preview", "c.yaml") and "keys and values" in loratune("plan", "c.yaml", *keys)
    assert not ran.exists()
    loratune("train", "c.yaml", *keys, "max_steps=2")
    page = Path("out/report.html").read_text()
    assert "Step 1: rows.jsonl, line" in page and "Step 2: " in page and "score: " in page and "note: " in page
    assert "<script>" not in page and "<b>" not in page and "rewards.py" not in Path("out/README.md").read_text()

    ran.unlink()
    monkeypatch.chdir(tmp_path)
    loratune("generate", "project/out", "Hi", "--max-new-tokens", "2")
    with pytest.raises(InputError, match="write --temperature"):
        loratune("generate", "project/out", "Hi", "temperature=2")
    loratune("merge", "project/out", "merged")
    assert "best eval_reward" in loratune("compare", "project/out") and not ran.exists()

    results = json.loads(loratune("eval", "project/out", "--json"))
    during = lines("project/out", "eval_reward")[-1]
    assert results["reward"] == during["eval_reward"] == -during["eval_loss"] == results["rewards/score"] > 0
    assert results["base_reward"] != results["reward"] and ran.exists()

    FineTuner.load("project/out", max_steps=3).train()
    assert "Resuming from" in said.text and "has changed" not in said.text
    write_rows(project / "rows.jsonl", [{"prompt": f"<script>{number}", "id": -number} for number in range(6)])
    with pytest.raises(InputError, match="the content of the data"):
        FineTuner.load("project/out", max_steps=4).train()


def test_metrics_pick_the_best_adapter_and_score_it_again(model, tmp_path):
    failing_steps = [2, 2, 4]  # the best, once more on resuming, and the last

    def peaks_at_two(completions, trainer_state):
        if failing_steps[:1] == [trainer_state.global_step]:
            raise KeyError
        return [-abs(trainer_state.global_step - 2)] * len(completions)

    def letters(completions, **_):
        return [len(text.strip()) for text in completions]

    rows = [{"question": "Hi" * count, "answer": "aaaaaa"} for count in (1, 2, 3)]
    functions = [peaks_at_two, letters, "regex:a"]
    keys = {"dtype": "fp32", "learning_rate": 1e-2, "max_steps": 9, "max_new_tokens": 5, "sample_replies": 0}
    choosing = {"eval_steps": 1, "early_stopping_patience": 2, "load_best_model_at_end": True}
    tuner = FineTuner(
        model, metrics=functions, metric_for_best_model="peaks_at_two", output_dir=tmp_path, **keys, **choosing
    )
    while failing_steps:
        with pytest.raises(RunError, match="the metric function `peaks_at_two` raised KeyError"):
            tuner.train(rows, rows)
        assert (tmp_path / f"checkpoints/step-{failing_steps.pop(0)}").exists()
    result = tuner.train(rows, rows)
    assert [line["step"] for line in lines(tmp_path, "eval_loss")] == [1, 2, 3, 4]
    assert (result.metrics["step"], result.metrics["best_step"]) == (4, 2)
    assert adapter_bytes(tmp_path) == adapter_bytes(tmp_path / "checkpoints/step-2")

    with pytest.raises(InputError, match=r"Pass it again, as in FineTuner.load\(folder, metrics=\[peaks_at_two\]\)"):
        FineTuner.load(tmp_path).evaluate(rows)
    after = FineTuner.load(tmp_path, metrics=functions).evaluate(rows, compare=True)
    during = lines(tmp_path, "eval_loss")[1]
    assert all(after[name] == during[f"eval_{name}"] for name in ("peaks_at_two", "letters", "regex"))
    predictions = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    replies = tuner.generate([row["question"] for row in rows], max_new_tokens=5)
    assert [line["metrics"]["letters"] for line in predictions] == [len(reply) for reply in replies]
    assert after["regex"] > after["base_regex"]


def test_replies_to_prompts_are_matched_with_their_rows_answers(model, tmp_path):
    tuner = FineTuner(model, rewards=["valid_json"], metrics=["regex:^"], output_dir=tmp_path, **QUICK)
    results = tuner.evaluate([{"prompt": "Hi", "answer": "never"}, {"prompt": "Ho"}], generate=True)
    assert (results["exact_match"], results["regex"]) == (0, 1) and 0 <= results["reward"] <= 1
