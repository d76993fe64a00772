"""ddp and fsdp under other launchers: torchrun on 3 ranks, and on 2 nodes."""

import json
import re
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from loratune import FineTuner
from tests.model.test_experts import FAMILIES, adapted_model
from tests.reference import (
    VOCAB,
    assert_same_step,
    moved_adapter,
    one_step_keys,
    our_step,
    peft_step,
    prefixed_rows,
    stored_step,
    tiny_model,
    token_rows,
    write_rows,
)
from tests.steering import assert_close_adapters, free_port, lines

RANKS = ["-m", "tests.ranks"]
LONGER = {"batch_size": 7, "num_train_epochs": 2, "learning_rate": 1e-3, "dtype": "fp32"}  # a last step of 1 example
IN_PIECES_AND_SPILLED = {
    "recomputed_layers": 4,
    "mlp_slice_tokens": 32,
    "spilled_inputs": {"device": 0, "host": 20_000, "disk": 0},
}


def write_cases(tiny, folder, cases):
    base = {"model": tiny.model, "adapter": tiny.adapter, "dataset": tiny.data, "dtype": "fp32"}
    path = folder / "cases.json"
    path.write_text(json.dumps([base | keys | {"output_dir": str(folder / name)} for name, keys in cases.items()]))
    return str(path)


def parity_cases(tiny):
    one = one_step_keys(tiny.rows) | {"micro_batch_tokens": 30}
    cases = {}
    for strategy in ("ddp", "fsdp"):
        cases |= {f"{strategy}-{q}": one | {"strategy": strategy, "quantization": q} for q in ("none", "int8", "nf4")}
        cases[f"{strategy}-longer"] = LONGER | {"strategy": strategy, "eval_dataset": tiny.data}
    return cases


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    model = tiny_model(folder / "model", "mixtral", num_local_experts=4, num_hidden_layers=2, tie_word_embeddings=True)
    whole = ["embed_tokens", "lm_head", "norm", "input_layernorm"]
    options = {"target_modules": ["q_proj", "v_proj"], "use_dora": True, "modules_to_save": whole}
    adapter = moved_adapter(folder / "adapter", model, **options)
    return {"model": model, "adapter": adapter}


@pytest.fixture(scope="module")
def unlike_llama(tmp_path_factory):
    """By the way that its micro-batches are made: a model and its adapter."""
    kinds = {"padded": ("bloom", {}), "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]})}
    found = {}
    for name, (kind, changes) in kinds.items():
        folder = tmp_path_factory.mktemp(name)
        model = tiny_model(folder / "model", kind, num_hidden_layers=2, **changes)
        found[name] = {"model": model, "adapter": moved_adapter(folder / "adapter", model)}
    return found


@pytest.fixture(scope="module")
def adapted_experts(tmp_path_factory):
    return {family: adapted_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    """Keys for rsLoRA, the 8-bit optimizer and new tokens, which the rows use, on an NF4 base."""
    folder = tmp_path_factory.mktemp("variants")
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, unk_token="w1"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder / "model")
    rows = [{"input_ids": [*row["input_ids"], VOCAB, 5, VOCAB + 1]} for row in token_rows()]
    keys = {"model": tiny_model(folder / "model", num_hidden_layers=2), "dataset": write_rows(folder / "r.jsonl", rows)}
    keys |= {"use_rslora": True, "optimizer": "adamw_8bit", "lora_r": 64, "new_tokens": ["<a>", "<b>"], "adapter": None}
    return keys | {"quantization": "nf4", "dtype": "fp32", "max_steps": 3}


@pytest.fixture(scope="module")
def three_ranks(tiny, variants, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    cases = parity_cases(tiny) | {f"{own}-variants": variants | {"strategy": own} for own in ("ddp", "fsdp")}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", f"--master-port={free_port()}"]
    long_rows = one_step_keys(tiny.rows) | {"plan": IN_PIECES_AND_SPILLED}
    cases |= {f"{own}-pieces": long_rows | {"strategy": own} for own in ("ddp", "fsdp")}
    cases["hang"] = {"strategy": "ddp", "max_steps": 2, "hang_seconds": 2}  # last, since it ends the processes
    done = subprocess.run([*command, *RANKS, write_cases(tiny, folder, cases)], capture_output=True, timeout=600)
    assert (folder / "hang").exists(), done.stderr.decode()
    assert done.returncode == 1
    (folder / "stderr").write_bytes(done.stderr)
    return folder


@pytest.fixture(scope="module")
def two_nodes(tiny, experts, unlike_llama, adapted_experts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    cases = parity_cases(tiny) | {
        f"{s}-experts": one_step_keys(tiny.rows) | experts | {"strategy": s} for s in ("ddp", "fsdp")
    }
    for family, keys in adapted_experts.items():
        cases |= {f"{own}-{family}": one_step_keys(tiny.rows) | keys | {"strategy": own} for own in ("ddp", "fsdp")}
    in_fp8 = one_step_keys(tiny.rows) | {"micro_batch_tokens": 30, "quantization": "fp8"}
    cases |= {f"{own}-fp8": in_fp8 | {"strategy": own} for own in ("ddp", "fsdp")}
    prefixed = one_step_keys(tiny.rows) | {"dataset": write_rows(folder / "prefixed.jsonl", prefixed_rows())}
    cases |= {f"{strategy}-prefix": prefixed | {"strategy": strategy} for strategy in ("ddp", "fsdp")}
    cases |= {name: one_step_keys(tiny.rows) | own | {"strategy": "fsdp"} for name, own in unlike_llama.items()}
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-port={free_port()}"]
    path = write_cases(tiny, folder, cases)
    agents = [subprocess.Popen([*command, f"--node-rank={node}", *RANKS, path]) for node in (0, 1)]
    try:
        assert [agent.wait(600) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    return folder


@pytest.fixture(params=["three_ranks", "two_nodes"])
def runs(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def single(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("single")
    for quantization in ("int8", "fp8", "nf4"):
        our_step(
            tiny.model, tiny.adapter, tiny.rows, folder / quantization, quantization=quantization, micro_batch_tokens=30
        )
    FineTuner(tiny.model, adapter=tiny.adapter, output_dir=folder / "longer", **LONGER).train(tiny.data, tiny.data)
    return folder


def measured(folder, case):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{case}.rank*"))]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_gradients_match_peft(runs, tiny, strategy):
    assert_same_step(stored_step(runs / f"{strategy}-none"), tiny.expected)
    assert {(rank["large_reductions"], rank["broadcasts"]) for rank in measured(runs, f"{strategy}-none")} == {(1, 0)}


def test_a_stuck_rank_is_named_and_a_slow_callback_is_waited_for(three_ranks):
    assert [line["step"] for line in lines(three_ranks / "hang")] == [1]
    blamed = re.findall(r"Rank (\d) on \S+ keeps the others waiting, at (\w+)", (three_ranks / "stderr").read_text())
    assert set(blamed) == {("1", "_happen")}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_quantized_runs_match_single(runs, single, strategy, quantization):
    assert_same_step(stored_step(runs / f"{strategy}-{quantization}"), stored_step(single / quantization))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_step_with_fewer_examples_than_ranks_and_evaluation(runs, single, strategy):
    assert_close_adapters(runs / f"{strategy}-longer", single / "longer")
    expected = lines(single / "longer", "eval_loss")[-1]["eval_loss"]
    assert lines(runs / f"{strategy}-longer", "eval_loss")[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert [rank["eval_loss"] for rank in measured(runs, f"{strategy}-longer")[:2]] == pytest.approx(
        [expected] * 2, rel=1e-5
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_experts_with_dora_and_tied_tables_that_are_trained_whole(two_nodes, tiny, experts, strategy):
    assert_same_step(stored_step(two_nodes / f"{strategy}-experts"), peft_step(*experts.values(), tiny.rows))


@pytest.mark.parametrize("name", ["padded", "hybrid"])
def test_other_kinds_of_micro_batch_under_fsdp(two_nodes, tiny, unlike_llama, name):
    assert_same_step(stored_step(two_nodes / name), peft_step(*unlike_llama[name].values(), tiny.rows))


@pytest.mark.parametrize("family", FAMILIES)
def test_adapted_experts(two_nodes, tiny, adapted_experts, family):
    expected = peft_step(*adapted_experts[family].values(), tiny.rows)
    for strategy in ("ddp", "fsdp"):
        assert_same_step(stored_step(two_nodes / f"{strategy}-{family}"), expected)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_fp8_matches_single(two_nodes, single, strategy):
    assert_same_step(stored_step(two_nodes / f"{strategy}-fp8"), stored_step(single / "fp8"))


@pytest.mark.parametrize("quantization", ["none", "int8", "nf4"])
def test_each_of_three_ranks_holds_a_third(three_ranks, quantization):
    assert [rank["share"] for rank in measured(three_ranks, f"fsdp-{quantization}")] == pytest.approx(
        [1 / 3] * 3, abs=0.01
    )


def test_variants_train_alike_on_every_placement(three_ranks, variants, tmp_path):
    FineTuner(**variants, output_dir=tmp_path / "single").train()
    FineTuner(**variants, strategy="device_map", devices=2, output_dir=tmp_path / "split").train()
    expected = [line[key] for line in lines(tmp_path / "single") for key in ("loss", "grad_norm")]
    assert expected[4] < expected[0]
    for folder in (tmp_path / "split", three_ranks / "ddp-variants", three_ranks / "fsdp-variants"):
        assert [line[key] for line in lines(folder) for key in ("loss", "grad_norm")] == pytest.approx(
            expected, rel=1e-3
        )


def test_sharded_bytes_are_not_16_bit_floats_whose_nans_cuda_would_rewrite(three_ranks):
    assert measured(three_ranks, "fsdp-int8")[0]["dtypes"] == ["torch.float32"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_shared_prefix(two_nodes, tiny, strategy):
    assert_same_step(
        stored_step(two_nodes / f"{strategy}-prefix"), peft_step(tiny.model, tiny.adapter, prefixed_rows())
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_rows_in_pieces_whose_inputs_are_sent_away(three_ranks, tiny, strategy):
    assert_same_step(stored_step(three_ranks / f"{strategy}-pieces"), tiny.expected)
