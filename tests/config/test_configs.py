"""Each example config plans for the hardware that its comment names, and `init` prints a valid one."""

import re
from pathlib import Path

import pytest
from random_model import llama_config

from loratune import FineTuner
from loratune.cli.init import starter_config
from loratune.config import make_config, read_yaml

CONFIGS = Path(__file__).parents[2] / "configs"
EXPECTED = {
    "7b-4xa100": ("ddp", 4),
    "7b-32k-4xa100": ("ddp", 4),
    "7b-fsdp-3xa40": ("fsdp", 3),
    "70b-8xa100": ("fsdp", 8),
    "70b-1x24gb": ("offload", 1),
    "8b-dpo-1x24gb": ("single", 1),
    "8b-grpo-1x24gb": ("single", 1),
}


def uncommented(text, folder):
    """The config with every suggested key switched on."""
    (folder / "all.yaml").write_text(re.sub(r"(?m)^# (?=[a-z_]+: )", "", text), encoding="utf-8")
    return make_config(read_yaml(folder / "all.yaml"))


@pytest.mark.parametrize("name", sorted({path.stem for path in CONFIGS.glob("*.yaml")} - {"quickstart"}))
def test_an_example_plans_for_its_hardware(name, tmp_path):
    text = (path := CONFIGS / f"{name}.yaml").read_text()
    gpus, ram = re.search(rf"loratune plan configs/{name}.yaml --gpus (\S+) --ram (\S+)", text).groups()
    llama_config(name.partition("-")[0], positions=32768 if "32k" in name else 4096).save_pretrained(tmp_path)
    plan = FineTuner.from_yaml(path, model=tmp_path).plan(gpus=gpus, ram=ram)
    assert (plan.strategy, plan.processes) == EXPECTED[name]
    assert plan.spare_bytes >= 0 and not plan.reads_disk_every_step and not plan.warnings
    assert uncommented(text, tmp_path).dataset


@pytest.mark.parametrize(
    "name", ["org/model", "null", "no", "*.jsonl", "a: b # c", 'C:\\"é"\n😀\x1b\u2028', "[x]", "-"]
)
def test_the_starter_config_holds_its_arguments_and_the_defaults(name, tmp_path):
    (tmp_path / "config.yaml").write_text(text := starter_config(name, name), encoding="utf-8")
    assert dict(make_config(read_yaml(tmp_path / "config.yaml"))) == dict(make_config({"model": name, "dataset": name}))
    assert uncommented(text, tmp_path).report_to == ["tensorboard"]
