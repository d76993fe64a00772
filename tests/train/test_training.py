"""The loop, through FineTuner and the command line."""

import gc
import json
import subprocess
import sys

import psutil
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from loratune import FineTuner, InputError
from loratune.config import make_config
from loratune.data.steps import Steps
from loratune.model.network import Network
from loratune.operations import preparation
from loratune.train import loop
from loratune.train.update import learning_rate
from tests.reference import plain_model, tiny_model, token_rows
from tests.steering import lines

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant"])
@pytest.mark.parametrize(("total", "warmup"), [(1, 0.03), (100, 0.03), (10, 0), (10, 4)])
def test_no_step_has_a_rate_of_zero(schedule, total, warmup):
    config = make_config({"model": "m", "lr_scheduler_type": schedule, "warmup_steps": warmup})
    rates = [learning_rate(config, step + 1, total) for step in range(total)]
    assert min(rates) > 0 and max(rates) == pytest.approx(config.learning_rate)


def test_several_steps_match_peft_with_torchs_adamw(tiny, tmp_path):
    keys = dict(batch_size=3, num_train_epochs=2, learning_rate=1e-3, weight_decay=0.1, max_grad_norm=0.5, dtype="fp32")
    tuner, seen = FineTuner(tiny.model, adapter=tiny.adapter, output_dir=tmp_path, **keys), []
    result = tuner.train(tiny.rows, on_step=seen.append)
    assert seen == lines(tmp_path) and result.metrics["step"] == 6
    assert set(seen[0]) == set(
        ["step", "loss", "grad_norm", "learning_rate", "tokens", "target_tokens", "seconds", "peak_memory_bytes"]
    )
    assert sum(line["tokens"] for line in seen) == 2 * sum(len(row["input_ids"]) for row in tiny.rows)

    model = PeftModel.from_pretrained(plain_model(tiny.model), tiny.adapter, is_trainable=True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, steps = torch.optim.AdamW(trained, weight_decay=0.1), Steps(tuner.config, len(tiny.rows))
    for line in seen:
        optimizer.zero_grad()
        rows = [
            {key: torch.tensor([value]) for key, value in tiny.rows[i].items()} for i in steps.examples(line["step"])
        ]
        loss = sum(model(**row, num_items_in_batch=line["target_tokens"]).loss for row in rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 0.5)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        optimizer.param_groups[0]["lr"] = line["learning_rate"]
        optimizer.step()

    # In a process that cannot import loratune.
    program = (
        "import sys; sys.modules['loratune'] = None; import torch, peft, transformers\n"
        "base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "model = peft.PeftModel.from_pretrained(base, sys.argv[2])\n"
        "torch.save(model(torch.arange(20)[None]).logits, sys.argv[2] + '/l')"
    )
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program, tiny.model, tmp_path], check=True)
    torch.testing.assert_close(torch.load(tmp_path / "l"), model(torch.arange(20)[None]).logits, rtol=1e-4, atol=1e-4)


def test_fp16_overflow_lowers_the_scale_and_loses_no_step(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "FIRST_FP16_SCALE", 2.0**30)
    FineTuner(tiny.model, adapter=tiny.adapter, dtype="fp16", max_steps=1, output_dir=tmp_path).train(tiny.rows)
    assert lines(tmp_path)[0]["loss"] == pytest.approx(tiny.expected[0], rel=1e-3)
    assert 1 < json.loads((tmp_path / "checkpoints/step-1/state.json").read_text())["state"]["loss_scale"] < 2**30


def test_a_run_that_resumes_in_fp16_gets_a_loss_scale(tiny, tmp_path, monkeypatch):
    FineTuner(tiny.model, max_steps=1, output_dir=tmp_path).train(tiny.rows)
    monkeypatch.setattr(preparation, "choose_precision", lambda *_: ("fp16", "fp16"))  # as `auto` is on a T4
    FineTuner(tiny.model, max_steps=2, output_dir=tmp_path).train(tiny.rows)
    assert json.loads((tmp_path / "checkpoints/step-2/state.json").read_text())["state"]["loss_scale"] > 1000


def test_the_best_checkpoint_is_kept_and_named(tiny, tmp_path):
    keys = dict(max_steps=8, eval_steps=1, save_steps=1, learning_rate=0.02, output_dir=tmp_path, profile=True)
    result = FineTuner(tiny.model, **keys).train(tiny.rows, token_rows(seed=9))
    best = min(lines(tmp_path, "eval_loss"), key=lambda line: line["eval_loss"])["step"]
    assert best < 7 and result.metrics["best_checkpoint"].endswith(f"step-{best}")
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {f"step-{step}" for step in (best, 7, 8)}
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_memory_and_files_stay_flat_and_an_accelerator_is_unharmed(tiny, tmp_path):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    accelerator, process, marks = Accelerator(cpu=True), psutil.Process(), []
    before, random_state = dict(vars(accelerator.state)), torch.get_rng_state()
    try:
        for number in range(10):
            keys = {"strategy": "offload" if number % 2 else "single", "max_steps": 2, "overwrite": True}
            FineTuner(tiny.model, output_dir=tmp_path, **keys).train(tiny.rows)
            marks.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
        assert load_file(tmp_path / "adapter_model.safetensors")[
            "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"
        ].any()
        assert dict(vars(accelerator.state)) == before and torch.equal(torch.get_rng_state(), random_state)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert not [
        each
        for each in gc.get_objects()
        if type(each) is Network and not each.adapters()[0].is_meta and each.spec.config.output_dir == str(tmp_path)
    ]
    assert marks[-1][0] - marks[3][0] < 20 * 2**20 and marks[-1][1] <= marks[3][1] and marks[-1][2] <= marks[3][2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("load_in_8_bit=true", "quantization: int8"),
        ("batch_size=0", "greater than or equal to 1"),
        ("dataset=absent.jsonl", "absent.jsonl"),
        ("dataset={tmp}/empty.jsonl", "empty.jsonl"),
        ("model=/absent/model", "neither a folder"),
        ("target_modules=[q_proj,v_prj]", "Did you mean v_proj"),
    ],
)
def test_bad_input_is_one_message_and_status_2(cli, tiny, tmp_path, override, message):
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "c.yaml").write_text(f"model: {tiny.model}\ndataset: {tiny.data}\noutput_dir: {tmp_path}/out\n")
    output = cli("train", tmp_path / "c.yaml", override.replace("{tmp}", str(tmp_path)), status=2)
    assert message in output.err and output.err.count("error: ") == 1 and not (tmp_path / "out").exists()


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "loratune", "--help"], capture_output=True, text=True
    )
    assert "preview" in done.stdout and " torch" not in done.stderr


def test_from_chats_to_replies_on_the_command_line(cli, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL).train_new_from_iterator(["red green sky grass"], 300)
    tokenizer.save_pretrained(tiny_model(tmp_path / "model", num_hidden_layers=2, initializer_range=0.3))
    (tmp_path / "rows.csv").write_text("thing,colour\nrose,red\ngrass,green\n")
    (tmp_path / "c.yaml").write_text(
        f"model: {tmp_path}/model\ndataset: {tmp_path}/rows.csv\n"
        "columns: {prompt: thing, completion: colour}\n"
        f"output_dir: {tmp_path}/out\nlearning_rate: 5e-3\nmax_steps: 60\n"
    )
    config, run = tmp_path / "c.yaml", tmp_path / "out"
    plan = json.loads(cli("plan", config, "--json").out)
    assert set(
        ["strategy", "processes", "device_bytes", "host_bytes", "disk_bytes", "micro_batch_tokens", "reason"]
    ) <= set(plan)
    example = json.loads(cli("preview", config, "--json", "--limit", 1).out)
    assert tokenizer.decode([label for label in example["labels"] if label != -100]) == "red<|im_end|>"
    assert "After:  red" in cli("train", config).err
    assert "is finished" in cli("train", config).err
    results = json.loads(cli("eval", run, tmp_path / "rows.csv", "--generate", "--json").out)
    assert (results["exact_match"], results["base_exact_match"]) == (1, 0)
    assert (
        results["eval_loss"] < results["base_eval_loss"]
        and len((run / "predictions.jsonl").read_text().splitlines()) == 2
    )
    assert cli("generate", run, "grass", "strategy=offload").out == "green\n"

    tuner, pieces = FineTuner.load(run, strategy="device_map", devices=2), []
    assert tuner.generate(["grass", [{"role": "user", "content": "rose"}]]) == ["green", "red"]
    assert tuner.generate("rose", on_text=pieces.append) == "".join(pieces) == "red"
    assert len({tuner.generate("sky", temperature=5.0, seed=seed, max_new_tokens=8) for seed in (1, 1, 2)}) == 2
    with pytest.raises(InputError, match="no option temp"):
        tuner.generate("rose", temp=1)
