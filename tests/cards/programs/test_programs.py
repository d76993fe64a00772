"""The programs as users start them, on two cards. `doctor` comes first: `train` then finds the kernels' verdicts."""

import json
import subprocess
import sys

import gpu_check
import pytest
import yaml

from loratune.kernels.choosing.catalog import kernels_for
from tests.cards.expectations import TOLERANCES
from tests.reference import assert_same_step, one_step_keys, stored_step


@pytest.fixture(autouse=True)
def as_on_a_real_card(every_kernel, monkeypatch):
    monkeypatch.setenv("LORATUNE_KERNELS", "device")  # checked as ever, but a stand-in's clock means nothing
    monkeypatch.setenv("USE_HUB_KERNELS", "1")  # transformers' default, which would download kernels


def run(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=900)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_doctor_finds_the_cards_every_kernel_right_and_nccl_working(tmp_path):
    report = json.loads(run(tmp_path, "-m", "loratune", "doctor", "--json").stdout)
    found = {finding["name"]: finding for finding in report["findings"]}
    assert [finding for finding in found.values() if finding["status"] == "problem"] == []
    assert "RTX4090, sm89, trains in bf16" in found["cuda:1"]["detail"]
    assert found["collective"]["detail"].startswith("nccl sums across 2")
    assert found["links"]["status"] == "ok"
    assert found["bitsandbytes"]["detail"] == "NF4 works on cuda:0"
    for kernel in kernels_for("int8"):
        assert found[kernel.name]["detail"] == f"cuda:0: {kernel.maker}"


def test_train_starts_its_own_workers_on_the_tuned_path(small, tmp_path):
    config = {"model": small.model, "adapter": small.adapter, "dataset": small.data}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | one_step_keys(small.rows)))
    done = run(tmp_path, "-m", "loratune", "train", "config.yaml", "strategy=ddp")
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr

    plan = json.loads((tmp_path / "out/plan.json").read_text())
    assert (plan["devices"], plan["dtype"]) == (["cuda:0", "cuda:1"], "bf16")
    assert not any(verdict.startswith("torch") for verdict in plan["kernels"].values())
    assert_same_step(stored_step(tmp_path / "out"), small.expected, TOLERANCES["bf16"])


def test_gpu_check(tmp_path):
    done = run(tmp_path, gpu_check.__file__, "--tiny", "--device=cuda", "--only=machine", "--only=parity half")
    report = json.loads((tmp_path / "gpu_check.json").read_text())
    assert [part for part in report["parts"].values() if not part["ok"]] == []
    assert done.returncode == 0 and report["ok"]
    assert report["device"] == "cuda"
    assert [part["warnings"] for part in report["parts"].values()] == [[], []]


def test_a_driver_that_is_too_old_stops_the_run_with_the_remedy(small, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA GeForce RTX 4090, 550.54'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("STANDIN_DRIVER", "12040")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"model": small.model, "dataset": small.data}))
    done = run(tmp_path, "-m", "loratune", "train", "config.yaml")
    assert done.returncode == 2
    assert "550.54" in done.stderr and "too old" in done.stderr
