"""The check's logic, with the CPU posing as a card and stand-ins for its kernels."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from loratune.errors import InputError
from loratune.kernels import attention
from loratune.kernels.choosing import choice, first_use, trials
from loratune.kernels.choosing.catalog import GROUPED_OPS, INT8_OPS, KERNELS, kernels_for
from loratune.kernels.choosing.first_use import check_kernels, known_verdicts
from loratune.kernels.lora import project
from loratune.kernels.matrices import int8
from tests.kernels.parity import frozen, outputs_and_gradients

CPU = torch.device("cpu")
SETUP = CPU, torch.bfloat16, "int8"
FOR_INT8 = [kernel.name for kernel in kernels_for("int8")]


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """Stand-ins by op name. They start out right, and twice as fast as torch."""
    routes = {name: KERNELS[name].torch_route() for name in FOR_INT8}
    routes["fp32_product"] = lambda left, right: left.float() @ right.float()  # unrounded, as cuBLAS's is
    stand_ins = {name: lambda *args, route=route: route(*args) for name, route in routes.items()}
    monkeypatch.setenv("LORATUNE_CACHE", str(tmp_path))
    monkeypatch.setattr(trials, "AWKWARD", [(20, 75, 100)])
    monkeypatch.setattr(trials, "TIMED", (32, 64, 64))
    monkeypatch.setattr(first_use, "_capability", lambda device: (8, 0))
    monkeypatch.setattr(first_use, "_kernel", stand_ins.get)
    clock = iter([2.0, 1.0] * 100)  # torch's route is timed first
    monkeypatch.setattr(first_use, "_seconds", lambda function, args, device: next(clock))
    return stand_ins


def step():
    torch.manual_seed(0)
    base, inputs = frozen(torch.randn(72, 64), "int8"), [torch.randn(shape) for shape in [(9, 64), (2, 64), (72, 2)]]
    return outputs_and_gradients(lambda x, a, b: project(x, [base], [(a, b)])[0], inputs)


def test_the_cpu_runs_no_check(monkeypatch, tmp_path):
    monkeypatch.setenv("LORATUNE_CACHE", str(tmp_path))
    assert check_kernels(*SETUP) == known_verdicts(*SETUP) == dict.fromkeys(FOR_INT8, "torch")
    assert not choice.kernels and not list(tmp_path.iterdir())


def test_an_imagined_card_has_no_verdict_yet():
    assert known_verdicts(torch.device("cuda:99"), torch.bfloat16, "nf4") == {
        name: "checked on first use" for name in [*FOR_INT8, "packed_product"] if name not in INT8_OPS
    }


def test_right_kernels_are_used_and_their_verdicts_kept(kernels, monkeypatch):
    assert set(known_verdicts(*SETUP).values()) == {"checked on first use"}
    random_state = torch.get_rng_state()
    verdicts = check_kernels(*SETUP)
    assert verdicts["scaled_product"] == "Triton, 2.0x torch's speed" and torch.equal(
        random_state, torch.get_rng_state()
    )
    assert choice.kernels == {(name, CPU): kernel for name, kernel in kernels.items()}
    monkeypatch.setattr(first_use, "_try", None)
    assert check_kernels(*SETUP) == known_verdicts(*SETUP) == verdicts
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert set(known_verdicts(*SETUP).values()) == {"checked on first use"}


def wrong_gradient(q, k, v, *rest):
    return attention.packed_attention.__wrapped__(q, k.detach() + (k - k.detach()) / 2, v, *rest)


FAULTS = {
    "quantize_rotated": lambda x: int8.round_rotated(torch.nn.functional.pad(x.float(), (0, -x.shape[1] % 64))),
    "quantize_scaled": lambda grad, scales: int8.round_rotated(grad.float().clone()),
    "scaled_product": lambda *args: int8.scaled_product.__wrapped__(*args[:5], None, args[6]),
    "scaled_transposed_product": lambda *args: int8.scaled_transposed_product.__wrapped__(*args) * torch.nan,
    "packed_attention": wrong_gradient,
    "norm_forward": lambda x, weight, eps, offset: KERNELS["norm_forward"].torch_route()(x, weight, eps),
    "turn": lambda x, cos, sin, sign: KERNELS["turn"].torch_route()(x, cos, sin, 1),
    "gate_backward": lambda grad, gate, up, name: KERNELS["gate_backward"].torch_route()(grad, gate, up, "silu"),
    "fold_tile": lambda raw, targets, *rest: KERNELS["fold_tile"].torch_route()(raw, targets * 0 - 1, *rest),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_kernel_is_dropped_and_the_run_stays_right(kernels, said, name):
    expected = step()
    kernels[name] = FAULTS[name]
    for _ in ("checked", "cached"):
        said.clear()
        assert "is wrong" in check_kernels(*SETUP)[name] and f"{name} falls back" in said.text
        assert {chosen for chosen, _ in choice.kernels} == set(kernels) - {name}
        assert all(map(torch.equal, step(), expected))
    if name in INT8_OPS:  # the fault is one that would have mattered
        choice.kernels[name, CPU] = FAULTS[name]
        assert not all(map(torch.equal, step(), expected))


def test_a_slower_kernel_is_not_chosen(kernels, monkeypatch, said):
    clock = iter([1.0, 2.0] * 100)
    monkeypatch.setattr(first_use, "_seconds", lambda *args: next(clock))
    assert "0.50x" in check_kernels(CPU, torch.bfloat16, "none")["packed_attention"]
    assert (
        list(choice.kernels) == [(name, CPU) for name in ("fp32_product", *GROUPED_OPS)]
        and "falls back" not in said.text
    )


def test_a_kernel_for_several_formats_has_a_verdict_for_each(kernels):
    unpack = KERNELS["unpack"].torch_route()
    kernels["packed_product"] = KERNELS["packed_product"].torch_route()
    kernels["few_row_product"] = KERNELS["few_row_product"].torch_route()
    kernels["unpack"] = lambda codes, matrix, dtype: unpack(codes, matrix, dtype) * (2 if matrix.group == 16 else 1)
    assert check_kernels(CPU, torch.bfloat16, "mxfp4-g32")["unpack"].startswith("Triton")
    assert known_verdicts(CPU, torch.bfloat16, "nvfp4-g16")["unpack"] == "checked on first use"
    assert "is wrong" in check_kernels(CPU, torch.bfloat16, "nvfp4-g16")["unpack"]


def test_a_trial_keeps_its_awkward_layout():
    view = torch.randn(5, 32).bfloat16()[:, 16:]
    copy = trials.copied(view, CPU)
    assert torch.equal(copy, view) and copy.data_ptr() != view.data_ptr()
    assert (copy.stride(), copy.storage_offset()) == ((32, 1), 16)


def test_timing_measures_the_call():
    assert first_use._seconds(time.sleep, (0.002,), CPU) >= 0.01


def test_a_kernel_that_fails_is_tried_again_next_time(kernels, said):
    working, kernels["scaled_product"] = kernels["scaled_product"], lambda *args: 1 / 0
    assert "ZeroDivisionError" in check_kernels(*SETUP)["scaled_product"] and "ZeroDivisionError" in said.text
    kernels["scaled_product"] = working
    assert check_kernels(*SETUP)["scaled_product"].startswith("Triton")


def test_ranks_share_one_check(kernels, monkeypatch):
    judged = []
    verdict = first_use.Verdict("chosen", "varlen")
    monkeypatch.setattr(first_use, "_judge", lambda *args: (time.sleep(0.02), judged.append(args), verdict)[-1])
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda rank: check_kernels(CPU, torch.bfloat16, "none"), range(3)))
    assert len(judged) == len(kernels_for("none")) and answers[0]["packed_attention"] == "varlen"
    assert answers == [answers[0]] * 3


def test_a_damaged_or_unwritable_cache_does_not_stop_the_run(kernels, monkeypatch, tmp_path, said):
    verdicts = check_kernels(*SETUP)
    (path,) = tmp_path.glob("kernels/*.json")
    path.write_text("[1")
    assert check_kernels(*SETUP) == verdicts
    monkeypatch.setenv("LORATUNE_CACHE", str(path))  # a file, not a folder
    assert check_kernels(*SETUP) == verdicts and "cannot be written" in said.text


def test_old_cards_and_the_switch_keep_to_torch(kernels, monkeypatch):
    check_kernels(*SETUP)
    monkeypatch.setattr(first_use, "_capability", lambda device: (7, 5))
    on_a_t4 = check_kernels(CPU, torch.float16, "int8")
    for_ampere = {name for name, verdict in on_a_t4.items() if "Ampere" in verdict}
    assert for_ampere == {"packed_attention", *INT8_OPS, *GROUPED_OPS}
    assert ("norm_forward", CPU) in choice.kernels and ("scaled_product", CPU) not in choice.kernels
    monkeypatch.setenv("LORATUNE_KERNELS", "torch")
    assert all("LORATUNE_KERNELS" in verdict for verdict in check_kernels(*SETUP).values()) and not choice.kernels


def test_device_mode_takes_what_is_right_without_timing_it(kernels, monkeypatch):
    monkeypatch.setenv("LORATUNE_KERNELS", "device")
    monkeypatch.setattr(first_use, "_seconds", None)
    kernels["turn"] = FAULTS["turn"]
    check_kernels(*SETUP)
    assert {name for name, _ in choice.kernels} == set(FOR_INT8) - {"turn"}
    monkeypatch.delenv("LORATUNE_KERNELS")
    assert set(known_verdicts(*SETUP).values()) == {"checked on first use"}  # an untimed verdict serves no other mode


def test_unchecked_mode_takes_every_kernel_and_keeps_no_verdict(kernels, monkeypatch, tmp_path):
    monkeypatch.setenv("LORATUNE_KERNELS", "unchecked")
    monkeypatch.setattr(first_use, "_try", None)
    assert all("unchecked" in verdict for verdict in check_kernels(*SETUP).values())
    assert len(choice.kernels) == len(FOR_INT8) and not list(tmp_path.iterdir())


def test_a_misspelt_mode_is_refused(monkeypatch):
    monkeypatch.setenv("LORATUNE_KERNELS", "troch")
    with pytest.raises(InputError, match="LORATUNE_KERNELS=troch.*`torch`"):
        check_kernels(*SETUP)


def test_kernels_that_fail_for_one_cause_share_a_warning(kernels, said):
    kernels["turn"] = kernels["fold_tile"] = lambda *args: 1 / 0
    check_kernels(*SETUP)
    assert "turn, fold_tile fall back" in said.text


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_no_kernel_is_wrong_on_this_card(dtype):
    verdicts = first_use.judge_kernels(torch.device("cuda:0"), dtype, "int8", again=True)
    assert not {name: verdict for name, verdict in verdicts.items() if verdict.outcome in ("wrong", "failed")}


@pytest.mark.parametrize("shape", trials.AWKWARD)
def test_a_right_attention_kernel_that_rounds_otherwise_passes_every_trial(shape):
    def other(q, k, v, lengths, boundaries, kind, queries=None):
        return attention.by_example(q.float(), k.float(), v.float(), lengths, kind, queries).to(q.dtype)

    for args in trials.Inputs(CPU, torch.bfloat16).packed_attention(*shape):
        expected = trials.with_gradients(attention.packed_attention, 3)(*trials.copied(args, CPU, widen=True))
        assert first_use.disagreement(trials.with_gradients(other, 3)(*args), expected) is None
