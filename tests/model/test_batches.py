"""Padded batches, for models that cannot be packed, against plain transformers + PEFT."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sweep_models import streaming
from transformers import AutoConfig

from loratune import FineTuner
from loratune.config import Config
from loratune.data.steps import padded_groups
from loratune.errors import InputError
from loratune.kernels.support import cuda_support
from loratune.model.batch import pad
from loratune.model.network import Network
from loratune.model.spec import ModelSpec, Shortcuts
from loratune.operations import preparation
from loratune.plan import DataShape
from loratune.plan.trace import Tracer
from loratune.plan.trace.worst_batches import longest_sequences, most_sequences
from loratune.selfcheck import comparison
from loratune.selfcheck.shortcuts import check_architecture
from tests.objectives.formulas import PAIRS, TOKENIZER
from tests.objectives.test_preferences import assert_follows_the_paper, config
from tests.reference import assert_same_step, moved_adapter, our_step, peft_step, tiny_model, token_rows, write_rows
from tests.steering import edit_plans


@pytest.fixture(scope="module")
def bloom(tmp_path_factory):
    """Its attention has a bias by distance, so it cannot be packed."""
    folder = tmp_path_factory.mktemp("bloom")
    model = tiny_model(folder / "model", "bloom", num_hidden_layers=2)
    TOKENIZER.save_pretrained(model)
    adapter = moved_adapter(folder / "adapter", model)
    rows = token_rows()
    pairs = write_rows(folder / "pairs.jsonl", PAIRS)
    return SimpleNamespace(
        model=model, adapter=adapter, rows=rows, pairs=pairs, expected=peft_step(model, adapter, rows)
    )


@pytest.fixture
def shapes(monkeypatch):
    """Of the micro-batches that a run trains on."""
    seen = []
    forward = Network.forward

    def spy(self, batch):
        if batch.dropout_seed and batch.dropout_seed[0] == 42:
            seen.append(tuple(batch.host.input_ids.shape))
        return forward(self, batch)

    monkeypatch.setattr(Network, "forward", spy)
    return seen


@pytest.mark.parametrize("keys", [{}, {"strategy": "offload"}, {"strategy": "device_map", "devices": 2}], ids=str)
def test_padded_batches_match_peft_within_their_budget(bloom, tmp_path, shapes, keys):
    with streaming():
        ours = our_step(
            bloom.model,
            bloom.adapter,
            bloom.rows,
            tmp_path / "out",
            micro_batch_tokens=120,
            offload_dir=tmp_path,
            **keys,
        )
    assert_same_step(ours, bloom.expected)
    assert sum(count for count, _ in shapes) == 8 and len(shapes) == 3
    assert all(count * longest <= 120 for count, longest in shapes)


def test_fused_mlps_take_padded_rows_in_slices(tiny, tmp_path, monkeypatch, shapes):
    edit_plans(
        monkeypatch, shortcuts={"packing": False}, micro_batch_tokens=1000, recomputed_layers=2, mlp_slice_tokens=128
    )
    assert_same_step(our_step(tiny.model, tiny.adapter, tiny.rows, tmp_path), tiny.expected)
    assert sum(count for count, _ in shapes) == 8 and len(shapes) <= 2


def test_a_pair_runs_together_on_a_model_that_cannot_be_packed(bloom, tmp_path):
    keys = config(bloom, "dpo", tmp_path, micro_batch_tokens=400)
    FineTuner(**keys).train()
    assert_follows_the_paper(keys)


def test_pairs_are_refused_where_padding_fails_too(bloom, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "check_architecture", lambda _: (Shortcuts(packing=False, padding=False), []))
    with pytest.raises(InputError, match="one sequence at a time.*objective: kto"):
        FineTuner(**config(bloom, "dpo", tmp_path)).train()


def test_padding_that_changes_the_result_is_turned_off(tmp_path, monkeypatch):
    def shifted(sequences):
        batch = pad(sequences)
        return replace(batch, host=batch.host._replace(input_ids=batch.host.input_ids.roll(1, dims=1)))

    monkeypatch.setenv("LORATUNE_CACHE", str(tmp_path))
    monkeypatch.setattr(comparison, "pad", shifted)
    shortcuts, notes = check_architecture(ModelSpec(Config(model="some/model"), AutoConfig.for_model("bloom")))
    assert shortcuts.one_at_a_time and shortcuts.replay
    assert "examples run one at a time" in notes[1]


def test_groups_are_cut_where_lengths_jump_and_keep_to_the_budget():
    assert padded_groups(range(6), [100, 2000, 90, 1900, 110, 95], 8192) == [[1, 3], [4, 0, 5, 2]]
    assert padded_groups([], [], 100) == []

    lengths = np.random.default_rng(0).integers(2, 700, 200)
    groups = padded_groups(range(200), lengths, 600)
    assert sorted(index for group in groups for index in group) == list(range(200))
    assert all(len(group) == 1 or len(group) * lengths[group].max() <= 600 for group in groups)


def test_the_plan_counts_padding():
    data = DataShape([[100, 60, 40, 20]], 1, 100)
    assert data.split(1, 1000).tokens == 220
    split = data.padded().split(1, 1000)
    assert (split.tokens, split.count, split.padding) == (400, 1, 400 / 220)
    assert longest_sequences(250, data.padded()) == [100, 100]
    assert most_sequences(250, data.padded()) == [83, 83, 83]

    model_config = AutoConfig.for_model("bloom", hidden_size=64, n_layer=3, n_head=4, vocab_size=100)
    spec = ModelSpec(Config(model="none"), model_config, shortcuts=Shortcuts(packing=False, layer_tuple=2))
    activations = Tracer(spec, cuda_support((8, 0)), data).activations(400, None)
    assert activations.traced and activations.hidden == 400 * 64 * 4
