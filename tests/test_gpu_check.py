import json
import os
import subprocess
import sys
import time
from contextlib import closing

import gpu_check
from gpu_parts.bench import Bench
from gpu_parts.worker import Part, Worker

ABSENT = ["bitsandbytes", "datasets", "gguf", "kernels", "openpyxl", "unsloth"]


def test_every_part_runs_in_tiny_mode_on_a_machine_with_few_libraries(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({ABSENT})")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), gpu_check.STAND_INS])}
    out = tmp_path / "report.json"
    command = [sys.executable, gpu_check.__file__, "--tiny", "--minutes=60", "--out", out]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert out.exists(), done.stderr
    report = json.loads(out.read_text())
    parts = report["parts"]
    assert {name: part for name, part in parts.items() if not part["ok"]} == {}
    assert done.returncode == 0 and report["ok"] and report["device"] == "cpu"
    assert report["left_out_for_lack_of"].keys() == {
        "parity nf4",
        "parity generation in nf4",
        "kernels of nf4",
        "speed nf4",
        "speed unsloth",
    }

    in_reach = {name for name, (_, *sides) in gpu_check.RATIOS.items() if all(side in parts for side in sides)}
    assert report["speed_ratios"].keys() == in_reach > {"half over peft", "fp8 over half", "many replies over peft"}
    assert parts["speed offload"]["plan"]["strategy"] == "offload"
    half = parts["speed half"]
    estimate = half["plan"]["estimated_step_seconds"]
    assert report["estimated_over_measured"]["speed half"] == estimate / half["steps"][-1]["seconds"]


def process_id(bench):
    return {"id": os.getpid()}


def crash(bench):
    os._exit(3)


def hang(bench):
    time.sleep(60)


def test_a_process_serves_until_a_part_fails_and_a_failure_is_only_a_result(tmp_path):
    bench = Bench(tmp_path, tiny=True, devices=1, device="cpu")
    failures = [
        ("absent_library:part", 20, "absent_library"),
        (f"{__name__}:crash", 20, "status 3"),
        (f"{__name__}:hang", 0.2, "no answer"),
    ]
    with closing(Worker()) as worker:
        ids = [worker.run(Part(f"{__name__}:process_id"), bench, 20)["id"] for _ in range(2)]
        assert ids[0] == ids[1]
        for function, seconds, error in failures:
            result = worker.run(Part(function), bench, seconds)
            assert not result["ok"] and error in result["error"]
            ids.append(worker.run(Part(f"{__name__}:process_id"), bench, 20)["id"])
        assert len(set(ids)) == 1 + len(failures)
        assert "no time" in worker.run(Part(f"{__name__}:hang"), bench, 0)["error"]
