"""The real TensorBoard, Weights & Biases and MLflow clients, offline."""

import json
import threading
from contextlib import contextmanager

import pytest

from loratune.config import make_config
from loratune.errors import InputError
from loratune.report import trackers
from loratune.runs.metrics import EvaluationMetrics, StepMetrics

CONFIG = make_config({"model": "org/model", "lora_r": 4})


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))


def report(name, run_dir, done, steps):
    tracker = trackers.Tracker(name, CONFIG, run_dir)
    tracker.start(done, 9)
    for step in steps:
        tracker.record(StepMetrics(step, step + done / 4, None, 1e-4, tokens=10, target_tokens=5, seconds=2))
    tracker.record(EvaluationMetrics(steps[-1], 0.5))
    tracker.close()


def crash_and_resume(name, tmp_path, said):
    """Step 3 is lost and run again. Its second loss is 3.5."""
    report(name, tmp_path / "run", 0, [1, 2, 3])
    report(name, tmp_path / "run", 2, [3, 4])
    assert not [record for record in said.records if record.name == "loratune"]  # a client has its own log
    assert {path.name for path in tmp_path.iterdir()} <= {"run", "home"}
    return tmp_path / "run/trackers" / name


def test_tensorboard(tmp_path, said):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reader.EventAccumulator(str(crash_and_resume("tensorboard", tmp_path, said))).Reload()
    assert [(each.step, each.value) for each in events.Scalars("loss")] == [(1, 1), (2, 2), (3, 3.5), (4, 4.5)]
    assert events.Scalars("tokens_per_second")[0].value == 5 and events.Scalars("eval_loss")[-1].step == 4


def wandb_history(path):
    """A .wandb file is a 7-byte header, then records that each have a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = path.read_bytes()[7:]
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        items, rest = Record.FromString(rest[7:end]).history.item, rest[end:]
        yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb(tmp_path, said):
    wandb = pytest.importorskip("wandb")
    try:
        folder = crash_and_resume("wandb", tmp_path, said)
        assert wandb.run is None
    finally:
        wandb.teardown()
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{(folder / 'id').read_text()}.wandb"}
    losses = [(row["step"], row["loss"]) for path in files for row in wandb_history(path) if "loss" in row]
    assert losses == [(1, 1), (2, 2), (3, 3), (3, 3.5), (4, 4.5)]


def test_mlflow(tmp_path, said):
    mlflow = pytest.importorskip("mlflow")
    client = mlflow.MlflowClient(f"sqlite:///{crash_and_resume('mlflow', tmp_path, said)}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("loratune").experiment_id])
    assert (run.info.status, run.data.params["lora_r"], run.data.metrics["loss"]) == ("FINISHED", "4", 4.5)
    assert sorted(each.step for each in client.get_metric_history(run.info.run_id, "loss")) == [1, 2, 3, 3, 4]
    assert mlflow.active_run() is None


def test_a_real_client_that_fails_warns_once(tmp_path, said):
    (tmp_path / "trackers").write_text("a file, where a folder should be")
    report("tensorboard", tmp_path, 0, [1, 2, 3])
    assert said.text.count("Stopped reporting to tensorboard") == 1


def test_a_failure_does_not_repeat_a_secret(tmp_path, said, monkeypatch):
    @contextmanager
    def client(config, folder, done):
        def send(step, values):
            raise RuntimeError("key 0123456789abcdef refused by https://me:hunter2@tracker.invalid")

        yield send

    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    monkeypatch.setitem(trackers._CLIENTS, "wandb", client)
    report("wandb", tmp_path, 0, [1, 2])
    assert len(said.messages) == 1 and "key *** refused by https://***@tracker.invalid" in said.text


def test_a_client_that_hangs_holds_up_no_step(tmp_path, said, monkeypatch):
    released = threading.Event()

    @contextmanager
    def client(config, folder, done):
        yield lambda step, values: released.wait()

    monkeypatch.setitem(trackers._CLIENTS, "mlflow", client)
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.1)
    report("mlflow", tmp_path, 0, [1, 2, 3])
    released.set()
    assert "had not finished" in said.text


def test_a_missing_client_names_its_extra(monkeypatch):
    monkeypatch.setattr(trackers.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"\[wandb\]"):
        trackers.check_trackers(CONFIG.replace(report_to=["wandb"]))
