"""What the plan says beyond its choice: where time will go, and which key would make a run fit."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from loratune.kernels.choosing.catalog import KERNELS
from loratune.model.spec import DTYPES
from loratune.model.targets.experts import key_that_freezes_experts
from loratune.plan.plan import Plan
from loratune.plan.precision import may_overflow_fp16
from loratune.plan.search import Candidate
from loratune.plan.timing import Clock
from loratune.plan.work import Problem
from loratune.system.hardware import Hardware
from loratune.system.sizes import GB, format_size
from loratune.weights.prequantized import stored_quantization

_WORTH_COMPILING_ON_CPU = 3600  # seconds of training
_WORTH_COMPILING_ON_CARD = 300
_GAIN_WORTH_ADVISING = 1.2
_GAIN_WORTH_FP8 = 1.1  # over int8, which is more exact
_COST_OF_FP8 = "Its gradients are clearly less exact than int8's, so compare `eval_loss` on a short run first."


def worth_compiling(problem: Problem, chosen: Candidate) -> bool:
    """Decided by the estimate, never by a clock, so that a resumed run rounds as the first one did."""
    seconds = chosen.seconds * problem.data.total_steps
    if not problem.devices.on_cpu:
        return seconds > _WORTH_COMPILING_ON_CARD
    has_room = chosen.plan.spare_bytes > GB  # the compiler lives in the same memory
    return has_room and seconds > _WORTH_COMPILING_ON_CPU


def _tokens_to_hide(problem: Problem, chosen: Candidate) -> float:
    """How many tokens a forward pass needs, for the moving of weights to hide behind it."""
    plan = chosen.plan
    work = chosen.work
    clock = Clock(problem, plan.strategy, cards=work.cards)
    moving = clock.fetch_seconds(plan.tiers) if plan.tiers else clock.gather_seconds()
    forward_a_token = len(problem.size.layers) * clock.passes(work).forward / work.split.mean_tokens / work.cards
    return moving / forward_a_token


def _fetching_notes(problem: Problem, chosen: Candidate) -> Iterator[str]:
    """What offload's copies cost, and from which batch size they cost nothing."""
    tiers = chosen.plan.tiers
    if not tiers or set(tiers.layer_homes) == {"device"}:
        return
    seconds = 2 * Clock(problem, "offload", cards=chosen.work.cards).fetch_seconds(tiers)
    tokens = _tokens_to_hide(problem, chosen)
    batch_size = math.ceil(tokens / problem.data.mean_length)
    yield (
        f"Fetching layers takes about {seconds:,.1f} s of copying a step. It hides behind computing "
        f"from `batch_size: {batch_size}` ({tokens:,.0f} tokens a step)."
    )


def idle_cards(problem: Problem, chosen: Candidate, hardware: Hardware) -> str | None:
    """Which cards the plan leaves idle, and why."""
    plan = chosen.plan
    config = problem.spec.config
    idle = [card.device for card in hardware.cards if card.device not in plan.cards_in_use]
    if not idle:
        return None

    if not set(idle) & set(problem.devices.names):
        launcher = hardware.launcher
        why = f"{launcher.name} started no process there" if launcher else f"`devices` is {config.devices}"
    elif config.strategy == "single":
        why = "`strategy: single` uses one card"
    elif plan.strategy == "offload" and not problem.spec.shortcuts.replay:
        why = "this model's layers cannot be run one at a time, which offload needs in order to share them out"
    elif plan.strategy == "single":
        why = "no placement on more cards fits and is estimated to be clearly faster"
    else:
        why = "on more cards the step would not fit, or is estimated to be slower"
    return f"It leaves {', '.join(idle)} idle: {why}."


def transfer_warnings(problem: Problem, chosen: Candidate) -> list[str]:
    """Said where a forward pass has too few tokens to hide the moving of weights behind."""
    plan = chosen.plan
    if plan.strategy == "fsdp":
        what = "Gathering layers"
        tokens = min(plan.micro_batch_tokens, problem.data.step_tokens / plan.processes)
    elif plan.tiers:
        what = "Moving layers"
        tokens = problem.data.step_tokens
    else:
        return []

    needed = _tokens_to_hide(problem, chosen)
    if tokens >= needed:
        return []
    batch_size = math.ceil(needed / problem.data.mean_length) * plan.processes
    if batch_size > problem.spec.config.batch_size:
        remedy = f"`batch_size: {batch_size}` would hide it"
    else:
        remedy = "`batch_size` is large enough, but memory holds no larger micro-batch"
        if problem.spec.quantization == "none":
            remedy += "; `quantization: int8` would halve it"
    return [
        f"{what} will take longer than computing: it hides behind {needed:,.0f} tokens, not {tokens:,.0f}. {remedy}."
    ]


def checkpoint_warnings(problem: Problem, plan: Plan) -> list[str]:
    """A checkpoint goes from the cards to RAM whole. Whole modules or experts' adapters can make it gigabytes."""
    needed = int(problem.size.adapters * problem.size.saved_copies)
    spare = problem.devices.host_budget - plan.host_bytes
    if problem.devices.on_cpu or needed <= max(spare, GB):
        return []
    return [
        f"Saving a checkpoint takes {format_size(needed)} of RAM, and the plan leaves {format_size(spare)}. "
        "`optimizer: adamw_8bit` would halve it, or train less: see `modules_to_save`, `freeze_experts` and `lora_r`."
    ]


def hardware_warnings(hardware: Hardware) -> list[str]:
    """For a torch that was built without CUDA. With a CUDA build the run is refused."""
    if not hardware.unusable_card:
        return []
    return [f"This runs on the CPU, since torch cannot use the GPU ({hardware.unusable_card}). Run `loratune doctor`."]


def _experts_note(problem: Problem) -> str:
    if problem.size.expert_adapters:
        return "Each expert has an adapter; `freeze_experts: true` takes less memory."
    key = key_that_freezes_experts(problem.spec.config)
    if key == "freeze_experts":
        return "Routers and stacked experts stay frozen (`freeze_experts`)."
    if key:
        return f"Routers and stacked experts stay frozen, since `{key}` does not work on them."
    return "Stacked experts stay frozen: `target_modules` does not name them, as experts.down_proj would."


def _model_notes(problem: Problem) -> Iterator[str]:
    spec = problem.spec
    if getattr(spec.model_config, "auto_map", None) and not spec.remote_code:
        yield f"The model's own code is not run: transformers' built-in {spec.model_config.model_type} class is."
    stored = stored_quantization(spec.model_config)
    if stored:
        products = "FP8" if spec.quantization == "fp8" and problem.devices.support.fp8 else "float"
        yield f"The checkpoint is quantized already ({stored}), and is used as it is, with {products} products."
    if problem.size.has_experts:
        yield f"{_experts_note(problem)} The router's auxiliary loss is not added."


def _mixer_notes(problem: Problem) -> Iterator[str]:
    """Which optional packages would speed a hybrid up."""
    capability = problem.devices.support.capability
    if not capability:
        return
    kernels = [KERNELS[name] for name in problem.size.mixer_ops]
    usable = [kernel for kernel in kernels if not kernel.lacks(capability, DTYPES[problem.spec.dtype])]
    missing = [kernel.maker for kernel in usable if not kernel.is_installed]
    if missing:
        yield (
            f"Without {' and '.join(missing)}, this model's mixers run in plain torch, which is slower. "
            f"Run `pip install {' '.join(missing)}`, or install loratune's `hybrids` extra."
        )


def _precision_notes(problem: Problem) -> Iterator[str]:
    spec = problem.spec
    support = problem.devices.support
    if spec.quantization == "int8" and not support.int8:
        yield "This device has no int8 instructions, so int8 saves memory here and its products run in floats."
    if spec.quantization == "fp8" and not support.fp8:
        yield "This device has no FP8 instructions, so fp8 saves memory here and its products run in floats."
    if problem.devices.on_cpu:
        is_native = spec.dtype == "fp32" or (spec.dtype == "bf16" and support.bf16)
        if not is_native:
            yield f"This CPU has no {spec.dtype} instructions, so products run in fp32. `dtype: auto` is faster."
    elif spec.config.dtype == "auto" and not support.bf16 and may_overflow_fp16(spec.model_config):
        yield "This card has no bf16, and this architecture overflows fp16, so it computes in fp32, which is slower."


def _8_bit_notes(problem: Problem, chosen: Candidate) -> Iterator[str]:
    """Which of int8 and fp8 suits the device. A gain is for the same micro-batches: freed memory can only add to it."""
    plan = chosen.plan
    current = problem.spec.quantization
    stored = stored_quantization(problem.spec.model_config)

    def gain_of(name: str) -> float:
        return chosen.seconds / Clock(problem, plan.strategy, name, chosen.work.cards).step_seconds(chosen.work, plan)

    has_fp8 = problem.devices.support.fp8
    if stored:
        if current == "e4m3" and has_fp8 and gain_of("fp8") >= _GAIN_WORTH_ADVISING:
            yield f"`quantization: fp8` would round activations too, and {_faster(gain_of('fp8'))}."
        return

    best = "fp8" if has_fp8 and gain_of("fp8") >= _GAIN_WORTH_FP8 * gain_of("int8") else "int8"
    gain = gain_of(best)
    cost = "It changes the result a little." if best == "int8" else _COST_OF_FP8
    if current == "none" and gain >= _GAIN_WORTH_ADVISING:
        yield f"`quantization: {best}` would shrink the weights and {_faster(gain)}. {cost}"
    elif current == "none" and (plan.strategy == "offload" or plan.recomputed_layers):
        yield (
            "`quantization: int8` would shrink the weights and leave more room for activations, though its products "
            "gain little here. It changes the result a little."
        )
    elif (current, best) == ("int8", "fp8"):
        yield f"`quantization: fp8` would {_faster(gain)}. {cost}"
    elif (current, best) == ("fp8", "int8"):
        speed = _faster(gain) if gain >= _GAIN_WORTH_FP8 else "be about as fast here"
        yield f"`quantization: int8` is more exact than fp8, and would {speed}."
    elif current == "fp8":
        yield f"fp8 is the faster 8-bit format here, by estimate. {_COST_OF_FP8}"


def _faster(gain: float) -> str:
    return f"make a step about {gain:.1f}x as fast here, by estimate"


def notes(problem: Problem, chosen: Candidate) -> list[str]:
    found = [*_model_notes(problem), *_mixer_notes(problem), *_precision_notes(problem), *_8_bit_notes(problem, chosen)]
    found += _fetching_notes(problem, chosen)
    if not chosen.work.activations.traced:
        found.insert(0, "Activation memory is a rough estimate for this model.")
    return found


def _changes_to_try(problem: Problem) -> dict[str, list[Any]]:
    """Config keys that can make room, each with its values from the mildest on."""
    config = problem.spec.config
    longest = problem.data.longest
    changes: dict[str, list[Any]] = {}
    if config.strategy != "auto":
        changes["strategy"] = ["auto"]
    if config.micro_batch_tokens != "auto":
        changes["micro_batch_tokens"] = ["auto"]
    if problem.spec.quantization in ("none", "int8", "fp8") and not stored_quantization(problem.spec.model_config):
        changes["quantization"] = ["int8", "nf4"]
    key, length = ("max_new_tokens", config.max_new_tokens) if problem.data.rollouts else ("max_length", longest)
    changes[key] = [length // share for share in (2, 4, 16) if length // share >= 64]
    if config.lora_r >= 16 and not config.adapter:
        changes["lora_r"] = [config.lora_r // 4]
    if config.modules_to_save and not config.adapter:
        changes["modules_to_save"] = [[]]
    return changes


def _more_memory(problem: Problem, closest: Plan) -> str:
    if closest.spare_bytes >= 0:
        return f"`max_host_memory` and free RAM of {format_size(closest.host_bytes)}"
    missing = -closest.spare_bytes * 1.15  # the reserve grows with the budget
    gigabytes = math.ceil((closest.budget_bytes + missing) / GB * 10) / 10
    limit = problem.spec.config.max_memory
    if limit is not None and limit <= closest.budget_bytes:
        return f"`max_memory: {gigabytes}GB`"
    return f"a device with {format_size(gigabytes * GB)} free"


def refusal(problem: Problem, closest: Plan, rejected: dict[str, str], fits_with: Callable[[str, Any], bool]) -> str:
    """`fits_with(key, value)` says whether a plan exists with that key changed."""
    remedies = []
    for key, values in _changes_to_try(problem).items():
        mildest = next((value for value in values if fits_with(key, value)), None)
        if mildest is not None:
            remedies.append(f"`{key}: {mildest}`")
    remedies.append(_more_memory(problem, closest))
    reasons = "".join(f"\n  {strategy}: {why}" for strategy, why in rejected.items())
    return f"No placement fits.{reasons}\nIt would fit with {', or '.join(remedies)}."
