"""Workers that loratune starts itself: from a notebook, and when things go wrong."""

import json
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from stress import kill_and_resume
from transformers import AutoTokenizer

from loratune import FineTuner, RunError
from loratune.errors import Stopped
from loratune.operations import training
from tests.launch.faults import faulty_train_job
from tests.reference import tiny_model
from tests.steering import adapter_bytes, assert_close_adapters, lines, living

KEYS = dict(batch_size=5, max_steps=8, learning_rate=1e-3, dtype="fp32", micro_batch_tokens=1, save_steps=1)


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    def train(fault=None, on_step=None, name="out", **keys):
        with monkeypatch.context() as patch:
            if fault:
                patch.setenv("FAULT", json.dumps(fault))
                patch.setattr(training, "train_job", faulty_train_job)
            tuner = FineTuner(tiny.model, adapter=tiny.adapter, output_dir=tmp_path / name, **KEYS | keys)
            return tuner.train(tiny.rows, on_step=on_step)

    return train


def stop_at(step):
    def on_step(line):
        if line["step"] == step:
            signal.raise_signal(signal.SIGTERM)

    return on_step


def test_a_run_survives_lack_of_memory_stops_and_a_frozen_worker_on_changing_placements(train, said, monkeypatch):
    with pytest.raises(Stopped, match="saved at step [34]"):
        train(("memory", 2), stop_at(3), strategy="ddp", devices=2)
    assert "Starting again from the last checkpoint" in said.text and "step-1" in said.text

    with pytest.raises(Stopped, match="saved at step 5"):
        train(None, stop_at(5), strategy="offload")

    monkeypatch.setenv("LORATUNE_HANG_SECONDS", "10")
    with pytest.raises(RunError, match=r"for 10 s\. Rank 1 on \S+ does not answer"):
        train(("frozen", 8), strategy="fsdp", devices=2)
    assert not [child for child in living(psutil.Process().children(True)) if child.status() == psutil.STATUS_STOPPED]

    folder = train().output_dir
    assert "step-7" in said.text
    assert [line["step"] for line in lines(folder)] == list(range(1, 9))
    assert_close_adapters(folder, train(name="uninterrupted").output_dir)


def test_a_workers_real_error_is_shown_once_and_nothing_is_left_behind(train):
    seen = SimpleNamespace()

    def note(line):
        seen.time = time.monotonic()
        children = living(psutil.Process().children(recursive=True))
        seen.family = [child for child in children if "loratune.launch.worker" in child.cmdline()]
        # Gone while the run is still going, so that no kill can leak it.
        seen.folder_is_gone = not Path(seen.family[0].cmdline()[-1]).parent.exists()

    with pytest.raises(RunError) as caught:
        train(("error", 2), note, devices=2)
    assert str(caught.value).count("ValueError: the real cause") == 1
    assert time.monotonic() - seen.time < 30
    assert len(seen.family) == 3 and not living(seen.family)
    assert seen.folder_is_gone


def test_killing_the_parent_leaves_no_process_and_the_run_resumes_bit_for_bit(tiny, tmp_path):
    keys = {"model": tiny.model, "dataset": tiny.data, "devices": 2, "max_steps": 20}
    folder, expected, kills = kill_and_resume(tmp_path, keys, kills=1, seed=0)
    assert kills == 1 and adapter_bytes(folder) == adapter_bytes(expected)


def test_kills_inside_saves(tiny, tmp_path):
    keys = {"model": tiny.model, "dataset": tiny.data, "max_steps": 40}
    folder, expected, kills = kill_and_resume(tmp_path, keys, kills=2, seed=0)
    assert kills == 2 and adapter_bytes(folder) == adapter_bytes(expected)


def test_a_notebook_trains_on_two_processes_and_then_again_on_one(tiny, tmp_path):
    def cell(devices):
        return nbformat.v4.new_code_cell(
            "from loratune import FineTuner\n"
            "steps = []\n"
            f"tuner = FineTuner({tiny.model!r}, devices={devices}, max_steps=2, output_dir='out-{devices}')\n"
            f"tuner.train({tiny.rows!r}, on_step=steps.append)\n"
            "assert len(steps) == 2 and steps[1]['loss'] < steps[0]['loss']\n"
            "print('trained')"
        )

    notebook = nbformat.v4.new_notebook(cells=[cell(2), cell(1)])
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    for executed in notebook.cells:
        assert "trained" in "".join(output.get("text", "") for output in executed.outputs).split()


def test_evaluate_and_generate_work_in_the_caller_after_fsdp(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = tiny_model(tmp_path / "model", num_hidden_layers=2, initializer_range=0.3)
    tokenizer.train_new_from_iterator(["red green sky grass"], 300).save_pretrained(model)
    rows = [{"prompt": "rose", "completion": "red"}, {"prompt": "grass", "completion": "green"}]
    keys = {"strategy": "fsdp", "devices": 2, "learning_rate": 5e-3, "max_steps": 60, "dtype": "fp32"}
    tuner = FineTuner(model, output_dir=tmp_path / "out", **keys)
    result = tuner.train(rows, eval_dataset=rows)
    assert [sample["after"] for sample in json.loads((tmp_path / "out/samples.json").read_text())] == ["red", "green"]
    assert tuner.evaluate()["eval_loss"] == pytest.approx(result.metrics["eval_loss"], rel=1e-4)
    assert tuner.generate("grass") == "green"
