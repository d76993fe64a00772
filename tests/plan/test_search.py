"""The choice by estimated time, at real shapes."""

import inspect
import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from random_model import llama_config
from torch.nn.attention.varlen import varlen_attn

from loratune.config import make_config
from loratune.model.spec import ModelSpec
from loratune.plan import DataShape, Plan, make_plan
from loratune.plan.footprints import FOOTPRINTS
from loratune.plan.search import Search
from loratune.plan.trace import Tracer
from loratune.system.hardware import imagine


def inputs(shape, gpus, rows, length, **keys):
    config = make_config({"model": shape, "batch_size": rows, **keys})
    spec = ModelSpec(config, llama_config(shape, positions=length), dtype="bf16", storage_dtype="bf16")
    return spec, DataShape.of_full_rows(config, length), imagine(gpus, "256GB")


@cache
def planned(*args, **keys):
    return make_plan(*inputs(*args, **keys))


def test_four_pcie_cards_get_a_device_map_and_nvlink_gets_fsdp():
    plan = planned("70b", "4xRTX4090", 16, 512, quantization="nf4")
    assert plan.strategy == "device_map"
    assert "slower, at an estimated" in plan.rejected["fsdp"]
    assert plan.recomputed_layers < 40
    homes = list(plan.device_map.values())[1:]
    assert homes == sorted(homes)
    assert all(14 <= homes.count(card) <= 24 for card in plan.devices)

    assert planned("70b", "4xA100-40GB", 16, 512, quantization="int8").strategy == "fsdp"


def test_dequantizing_is_worth_a_large_micro_batch_and_recomputing_is_not():
    nf4 = planned("8b", "1xRTX4090", 2, 2048, quantization="nf4")
    assert nf4.micro_batch_tokens == 4096
    assert nf4.recomputed_layers <= 4
    bf16 = planned("8b", "1xRTX4090", 2, 2048)
    assert bf16.micro_batch_tokens == 2048
    assert 0 < bf16.recomputed_layers <= 10


def test_the_ladder_has_the_sizes_between_powers_of_two_and_traces_few(monkeypatch):
    sizes = []
    activations = Tracer.activations
    monkeypatch.setattr(Tracer, "activations", lambda *args: sizes.append(args[1]) or activations(*args))
    plan = planned("8b", "1xA100-40GB", 24, 512)
    repeats_keys = "enable_gqa" not in inspect.signature(varlen_attn).parameters  # as torch 2.11 must, in more memory
    assert (plan.micro_batch_tokens, plan.recomputed_layers) == (4096 if repeats_keys else 6144, 0)
    plan = planned("8b", "1xRTX4090", 24, 512)
    assert (plan.micro_batch_tokens, plan.recomputed_layers) == (1536, 0)
    assert len(sizes) <= 4


def test_long_rows_keep_attention_and_recompute_no_layer_that_need_not_be():
    search = Search(*inputs("8b", "1xA100-80GB", 1, 32768))
    best = search.run().best
    assert best.plan.keeps_attention
    assert best.plan.spare_bytes >= 0
    one_fewer = replace(best.work, recomputed=best.work.recomputed - 1)
    assert FOOTPRINTS["single"](search.problem, one_fewer).spare_bytes < 0


def advice(card, **keys):
    """Each format that the plan's notes name, with the gain if they give one."""
    notes = planned("8b", card, 2, 2048, **keys).notes
    found = (re.match(r"`quantization: (\w+)`(?:.*about ([\d.]+)x as fast)?", note) for note in notes)
    return {match[1]: match[2] and float(match[2]) for match in found if match}


def test_advice_on_8_bits_follows_the_card():
    assert advice("1xRTX4090") == pytest.approx({"int8": 1.7}, abs=0.11)
    assert advice("1xA100-80GB") == pytest.approx({"int8": 1.3}, abs=0.11)
    assert advice("1xH100") == pytest.approx({"fp8": 1.3}, abs=0.11)
    assert list(advice("1xH100", quantization="int8")) == ["fp8"]
    assert list(advice("1xA100-80GB", quantization="fp8")) == ["int8"]
    assert advice("1xH100", quantization="fp8") == {}


@pytest.mark.parametrize("quantization", ["none", "int8", "fp8"])
def test_fp8_is_never_named_without_its_cost(quantization):
    (note,) = (note for note in planned("8b", "1xH100", 2, 2048, quantization=quantization).notes if "fp8" in note)
    assert "less exact than int8" in note


@pytest.mark.parametrize(("gpus", "published"), [("1xRTX4090", 3083), ("1xH100", 12473)])
def test_the_estimate_is_near_published_rates(gpus, published):
    tokens_a_second = 2 * 2048 / planned("8b", gpus, 2, 2048).estimated_step_seconds
    assert tokens_a_second == pytest.approx(published, rel=0.3)


def test_a_reference_costs_one_more_forward_pass():
    seconds = [planned("8b", "1xA100-80GB", 1, 1024, objective=name).estimated_step_seconds for name in ("dpo", "orpo")]
    assert 1.4 < seconds[0] / seconds[1] < 1.5


def test_the_same_inputs_give_the_same_plan():
    assert make_plan(*inputs("8b", "1xRTX4090", 2, 2048)) == planned("8b", "1xRTX4090", 2, 2048)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(None, ""), (20, "under a minute"), (2113, "35 minutes"), (7900, "2 hours and 10 minutes"), (180000, "2 days")],
)
def test_the_time_is_shown_as_an_estimate(seconds, text):
    plan = replace(planned("8b", "1xRTX4090", 2, 2048), estimated_step_seconds=1.234, estimated_run_seconds=seconds)
    assert re.search(rf"Time +about 1\.2 s a step.*{text}.*\(an estimate\)", repr(plan))
    assert Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == plan


def test_a_plan_stored_before_there_were_estimates_opens():
    stored = json.loads((Path(__file__).parents[1] / "format_1/run/plan.json").read_text())
    plan = Plan.from_dict(stored)
    assert plan.device_bytes == stored["device_bytes"]
    assert "Time" not in dict(plan.rows())


def test_leaner_plans_give_up_one_thing_at_a_time():
    plan = replace(planned("8b", "1xRTX4090", 2, 2048), micro_batch_tokens=8192, keeps_attention=True)
    seen = []
    while plan := plan.leaner(longest=4096, layers=32):
        recomputes_all = plan.recomputed_layers == 32
        seen.append((plan.micro_batch_tokens, recomputes_all, plan.keeps_attention, plan.mlp_slice_tokens))
    assert seen == [
        (4096, False, True, None),
        (4096, True, True, None),
        (4096, True, False, None),
        (4096, True, False, 2048),
    ]
