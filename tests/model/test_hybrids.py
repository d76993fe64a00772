"""Packed hybrids, whose convolutions and recurrences see the sequences apart, against plain transformers + PEFT."""

from collections import Counter

import pytest
from sweep_models import save_peft_adapter, save_tiny, streaming
from transformers import AutoConfig

from loratune import FineTuner
from loratune.config import Config
from loratune.kernels.choosing import choice, first_use
from loratune.kernels.choosing.catalog import KERNELS, Kernel
from loratune.kernels.support import cuda_support
from loratune.model import modules
from loratune.model.network import Network
from loratune.model.spec import ModelSpec
from loratune.plan import DataShape
from loratune.plan.trace import Tracer
from tests import reference

ONE_OF_EACH = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SHORT_CONVOLUTIONS = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
HYBRIDS = {
    "qwen3_5_text": ONE_OF_EACH,
    "qwen3_next": ONE_OF_EACH,
    "nemotron_h": {},
    "granitemoehybrid": ONE_OF_EACH,
    "lfm2": SHORT_CONVOLUTIONS,
}


def rows_with_a_shared_start():
    """The longest is so long that the mixers run it in a group of its own."""
    (start,) = reference.token_rows([11], vocab=190, seed=3)
    rows = reference.token_rows((21, 3, 150, 9, 14), vocab=190)
    return [{"input_ids": start["input_ids"] + row["input_ids"], "labels": [-100] * 11 + row["labels"]} for row in rows]


@pytest.fixture
def batches(monkeypatch):
    """The micro-batches that a run trains on."""
    seen = []
    forward = Network.forward

    def spy(self, batch):
        if batch.dropout_seed and batch.dropout_seed[0] == 42:
            seen.append(batch)
        return forward(self, batch)

    monkeypatch.setattr(Network, "forward", spy)
    return seen


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_packed_hybrid_matches_peft(kind, tmp_path, batches):
    model = save_tiny(kind, tmp_path / "model", **HYBRIDS[kind])
    adapter = save_peft_adapter(tmp_path / "adapter", model)
    rows = rows_with_a_shared_start()
    expected = reference.peft_step(model, adapter, rows)
    for strategy in ("single", "offload"):
        keys = {"strategy": strategy, "micro_batch_tokens": 1000, "offload_dir": tmp_path / "spill"}
        with streaming():
            reference.assert_same_step(reference.our_step(model, adapter, rows, tmp_path / strategy, **keys), expected)

    assert len(batches) == 2
    for batch in batches:
        assert not batch.is_padded and batch.rows < sum(batch.lengths) == 252
        ((groups, _),) = batch.groupings.values()
        assert [tuple(group.shape) for group in groups] == [(1, 161), (4, 32)]


@pytest.mark.parametrize("kind", HYBRIDS)
def test_mixers_call_our_ops(kind):
    config = AutoConfig.for_model(kind, **HYBRIDS[kind])
    expected = ["causal_convolution", "gated_delta_rule"] if "qwen" in kind else ["causal_convolution"]
    assert Network(ModelSpec(Config(model="none"), config)).mixer_ops == expected


def test_a_packages_kernel_runs_only_once_it_has_passed_its_check(tmp_path, monkeypatch, said):
    model = save_tiny("qwen3_5_text", tmp_path / "model", **ONE_OF_EACH)
    adapter = save_peft_adapter(tmp_path / "adapter", model)
    rows = reference.token_rows((70, 9), vocab=190)
    with streaming():
        assert "flash-linear-attention" in " ".join(FineTuner(model, max_length=32).plan(gpus="1xH100").notes)

    calls = Counter()

    def package_kernel(name):
        def kernel(*args):
            calls[name, args[0].shape[1]] += 1
            return KERNELS[name].torch_route()(*args) * (1.1 if name == "gated_delta_rule" else 1)

        return kernel

    monkeypatch.setenv("LORATUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LORATUNE_KERNELS", "device")
    monkeypatch.setattr(choice, "kernels", {})
    monkeypatch.setattr(Kernel, "is_installed", True)
    monkeypatch.setattr(first_use, "_ruled_out", lambda name, *_: None if KERNELS[name].package else "torch")
    monkeypatch.setattr(first_use, "_kernel", package_kernel)
    with streaming():
        ours = reference.our_step(model, adapter, rows, tmp_path / "out")
    reference.assert_same_step(ours, reference.peft_step(model, adapter, rows))
    assert "gated_delta_rule falls back" in said.text
    assert calls["causal_convolution", 70] and not calls["gated_delta_rule", 70]


def test_a_mixers_projections_run_once_on_the_packed_rows(tmp_path, monkeypatch):
    model = reference.tiny_model(tmp_path / "model", "lfm2", **SHORT_CONVOLUTIONS)
    rows = reference.token_rows((300, 20, 10))
    products = Counter()
    project = modules.project_together

    def spy(x, linears, *args, **kwargs):
        batch = modules.running_batch()
        if batch and batch.dropout_seed and batch.rows == 330 and ".conv." in linears[0].frozen.name:
            products[tuple(x.shape[:2])] += 1
        return project(x, linears, *args, **kwargs)

    monkeypatch.setattr(modules, "project_together", spy)
    with streaming():
        reference.our_step(model, None, rows, tmp_path / "out", micro_batch_tokens=1000)
    assert products == {(1, 330): 2}


def test_the_trace_allows_for_each_short_sequences_own_chunk():
    sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2, num_key_value_heads=2, vocab_size=100)
    sizes |= dict(mamba_n_heads=2, mamba_d_state=16, mamba_chunk_size=128)
    spec = ModelSpec(Config(model="none"), AutoConfig.for_model("granitemoehybrid", **sizes, **ONE_OF_EACH))
    long, short = (
        Tracer(spec, cuda_support((8, 0)), DataShape([step], 1, 128)).activations(128, None)
        for step in ([128], [8] * 16)
    )
    assert long.traced and short.traced
    assert short.kept[0] > 3 * long.kept[0]
