"""Reading a run's folder, and steering runs in ways that no config key can at a tiny size."""

import json
import socket
from dataclasses import replace
from pathlib import Path

import psutil
from safetensors.torch import load_file

from loratune.operations.preparation import Preparation


def lines(folder, having="loss"):
    rows = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if having in row]


def adapter_bytes(folder):
    return (Path(folder) / "adapter_model.safetensors").read_bytes()


def assert_close_adapters(folder, expected, tolerance=1e-4):
    ours, theirs = (load_file(Path(own) / "adapter_model.safetensors") for own in (folder, expected))
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        assert value.any(), name
        assert (ours[name] - value).norm() <= tolerance * value.norm(), name


def edit_plans(monkeypatch, tiers=None, shortcuts=None, **changes):
    planned = Preparation.plan

    def plan(self, *args, **kwargs):
        spec, plan = planned(self, *args, **kwargs)
        plan = replace(plan, tiers=plan.tiers and replace(plan.tiers, **tiers or {}), **changes)
        return replace(spec, shortcuts=replace(spec.shortcuts, **shortcuts or {})), plan

    monkeypatch.setattr(Preparation, "plan", plan)


def living(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    return list(filter(alive, processes))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])
