import json
import traceback
import weakref
from itertools import islice

import pytest
import torch
from random_model import llama_config

from loratune import FineTuner, InputError
from loratune.operations import training
from loratune.plan.trace.live_bytes import LiveBytes
from loratune.system.sizes import GB
from loratune.train.loop import Loop
from tests.reference import tiny_model, token_rows


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for shape in ("7b", "70b"):
        llama_config(shape).save_pretrained(folder / shape)
    return folder


@pytest.mark.parametrize(
    ("shape", "quantization", "gpus", "ram", "strategy"),
    [
        ("7b", "none", "4x40GB", "256GB", "ddp"),
        ("70b", "none", "8x80GB", "512GB", "fsdp"),
        ("70b", "nf4", "4x80GB", "256GB", "ddp"),
        ("70b", "nf4", "1x24GB", "32GB", "offload"),
        ("70b", "int8", "1x24GB", "32GB", "offload"),
        ("70b", "none", "1x24GB", "32GB", "offload"),
        ("70b", "nf4", "40GB,20GB", "64GB", "device_map"),
    ],
)
def test_real_shapes(shapes, shape, quantization, gpus, ram, strategy):
    # On unlike cards, offload's even share of the layers is estimated to be faster than a device map's uneven one.
    asked = strategy if strategy == "device_map" else "auto"
    plan = FineTuner(shapes / shape, quantization=quantization, strategy=asked).plan(gpus, ram)
    assert plan.strategy == strategy and len(plan.rejected) == 4 and plan.spare_bytes >= 0
    assert not any("rough estimate" in note for note in plan.notes)
    if strategy == "offload":
        assert plan.device_bytes < 22 * GB and plan.host_bytes < 32 * GB and "Moved a step" in repr(plan)
    if strategy == "fsdp":
        assert not plan.warnings
        over_pcie = FineTuner(shapes / shape, strategy="fsdp").plan("8xA100-80GB-PCIe", ram)
        assert "batch_size: " in over_pcie.warnings[0]
    if strategy == "device_map":
        homes = list(plan.device_map.values())
        assert homes == sorted(homes) and homes.count("cuda:0") > homes.count("cuda:1") > 0


def test_a_refusal_says_by_how_much_and_which_key_helps(shapes):
    with pytest.raises(InputError, match=r"(?s)single: needs .* short.*`strategy: auto`, or `quantization: int8`"):
        FineTuner(shapes / "7b", strategy="single", max_length=100).plan("12GB", "64GB")


def test_whole_tables_are_counted_on_the_card_and_in_a_checkpoint(shapes):
    def plan(**keys):
        return FineTuner(shapes / "7b", quantization="nf4", max_length=100, **keys).plan("1x80GB", "5GB")

    without, whole = plan(), plan(modules_to_save=["embed_tokens", "lm_head"])
    added = whole.memory["adapters and optimizer"] - without.memory["adapters and optimizer"]
    assert added == pytest.approx(2 * 32000 * 4096 * 16, rel=0.01)
    assert not without.warnings and "Saving a checkpoint takes 3.4 GB of RAM" in whole.warnings[0]


def test_memory_is_flat_in_the_batch_size_and_linear_in_the_length(shapes):
    def activations(**keys):
        plan = FineTuner(shapes / "7b", micro_batch_tokens=1024, **keys).plan("1x400GB", "64GB")
        return plan.memory["activations"]

    short = activations(max_length=1024)
    assert activations(max_length=1024, batch_size=160) == short
    assert 3 * short < activations(max_length=4096) <= 4.01 * short


SHAPES = {
    "wide": dict(hidden_size=256, intermediate_size=704, num_hidden_layers=4, vocab_size=2000),
    "deep": dict(hidden_size=128, intermediate_size=320, num_hidden_layers=8, vocab_size=512, tie_word_embeddings=True),
}
CASES = [
    (shape, length, strategy, quantization)
    for shape, length in (("wide", 24), ("wide", 200), ("deep", 96))
    for strategy in ("single", "offload")
    for quantization in ("none", "int8", "nf4")
] + [("deep", 200, strategy, "none") for strategy in ("recomputed", "streamed", "ddp", "fsdp")]
CASES += [("wide", 24, "whole modules", "none")]


def called_by_fsdp():
    return any("_fully_shard" in frame.f_code.co_filename for frame, _ in islice(traceback.walk_stack(None), 8))


class Measured(LiveBytes):
    """FSDP frees a gathered layer by resizing its storage, which no op shows."""

    def __init__(self):
        super().__init__()
        self.resized, self.resized_bytes = weakref.WeakValueDictionary(), 0
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        now = sum(storage.nbytes() for storage in self.resized.values())
        self.live, self.resized_bytes = self.live + now - self.resized_bytes, now
        if func is torch.ops.aten.empty.memory_format and called_by_fsdp():
            result = func(*args, **kwargs)
            self.resized[id(result.untyped_storage())] = result.untyped_storage()
            return result
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.peak = max(self.peak, self.live)
        return result


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    return {name: tiny_model(tmp_path_factory.mktemp(name), **shape) for name, shape in SHAPES.items()}


@pytest.fixture
def as_one_of_three_ranks(monkeypatch):
    """torch's fake process group: collectives give tensors of the right sizes, and move nothing."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from loratune.placement import Group

    class Alone(Group):
        def from_first(self, action):
            return action()

    def join():
        dist.init_process_group("fake", rank=0, world_size=3, store=FakeStore())
        monkeypatch.setattr(training, "execute", lambda action, job, _, caller: action(job, Alone(0, 3), caller))

    yield join
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize(("shape", "length", "strategy", "quantization"), CASES)
def test_predicted_peak_is_a_little_above_the_measured(
    sized, tmp_path, monkeypatch, as_one_of_three_ranks, shape, length, strategy, quantization
):
    keys = {"strategy": strategy, "quantization": quantization, "dtype": "fp32", "micro_batch_tokens": 2 * length}
    if strategy in ("ddp", "fsdp"):
        as_one_of_three_ranks()
        keys["devices"] = 3
    elif strategy == "whole modules":
        keys |= {"strategy": "single", "modules_to_save": ["embed_tokens", "lm_head", "norm", "input_layernorm"]}
    elif strategy in ("recomputed", "streamed"):
        keys["strategy"] = "single" if strategy == "recomputed" else "offload"
        monkeypatch.setattr("loratune.plan.devices.Devices.reserve", lambda *_: 0)
        # Mapped layers take the place of the two buffers, and no op allocates them.
        monkeypatch.setattr("loratune.placement.offload.mapper.CheckpointLayer.find", lambda *_: None)
        keys["max_memory"] = "17MB" if strategy == "recomputed" else "15MB"
    tuner = FineTuner(
        sized[shape], batch_size=6, max_steps=2, output_dir=tmp_path / "out", offload_dir=tmp_path, **keys
    )
    counter, peaks, step, execute = Measured(), [], Loop._step, training.execute

    def measured_step(self, number):
        counter.peak = counter.live
        line = step(self, number)
        peaks.append(counter.peak)
        return line

    def counted(*args):
        with counter:
            return execute(*args)

    monkeypatch.setattr(Loop, "_step", measured_step)
    monkeypatch.setattr(training, "execute", counted)
    tuner.train(token_rows([length] * 6))
    plan = json.loads((tmp_path / "out" / "plan.json").read_text())
    assert max(peaks) <= plan["device_bytes"] <= 1.1 * max(peaks)
