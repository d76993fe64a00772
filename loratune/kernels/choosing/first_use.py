"""The first-use check: a device kernel runs only where it has matched its reference and beaten the torch route."""

import json
import os
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from filelock import FileLock

from loratune.kernels.choosing import choice, trials
from loratune.kernels.choosing.agreement import disagreement, first_line
from loratune.kernels.choosing.catalog import KERNELS, kernels_for
from loratune.system import files
from loratune.system.caches import cache_file, code_digest
from loratune.system.terminal import log

_CPU = torch.device("cpu")


class Verdict(NamedTuple):
    outcome: Literal["chosen", "slower", "wrong", "failed", "none"]  # "none": no kernel applies
    text: str


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _capability(device: torch.device) -> tuple[int, int] | None:
    """None for anything but an NVIDIA card that is present."""
    present = device.type == "cuda" and torch.version.cuda and (device.index or 0) < torch.cuda.device_count()
    return torch.cuda.get_device_capability(device) if present else None


def _ruled_out(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """The verdict on an op for which there is no kernel to try."""
    kernel = KERNELS[name]
    if choice.torch_only():
        return "torch (LORATUNE_KERNELS=torch)"
    if kernel.maker == "Triton" and _interpreting():
        return None
    capability = _capability(device)
    if capability is None:
        return "torch"
    lacking = kernel.lacks(capability, dtype)
    return f"torch (the kernel needs {lacking})" if lacking else None


def _kernel(name: str) -> Callable[..., Any]:
    return KERNELS[name].device_code()


def _seconds(function: Callable[..., Any], args: trials.Arguments, device: torch.device) -> float:
    rounds = []
    for _ in range(4):  # the first warms up
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(5):
            function(*args)
        torch.get_device_module(device).synchronize(device)
        rounds.append(time.perf_counter() - start)
    return min(rounds)


def _try(name: str, device: torch.device, dtype: torch.dtype, quantization: str) -> Verdict:
    kernel = KERNELS[name]
    code = _kernel(name)
    route = kernel.torch_route()
    if kernel.gradients:
        code = trials.with_gradients(code, kernel.gradients)
        route = trials.with_gradients(route, kernel.gradients)
    cases = getattr(trials.Inputs(device, dtype, quantization), name)

    def wrong(problem: str) -> Verdict:
        return Verdict("wrong", f"torch (the {kernel.maker} kernel is wrong: {problem})")

    for shape in trials.AWKWARD:
        for args in cases(*shape):
            # The reference runs on the CPU in fp32, so that it shares no fault with the card.
            expected = route(*trials.copied(args, _CPU, widen=True))
            problem = disagreement(code(*trials.copied(args, device)), expected)
            if problem:
                return wrong(problem)
    if _interpreting():
        return Verdict("chosen", f"{kernel.maker}, interpreted")
    if choice.mode() == "device" or not kernel.timed:
        return Verdict("chosen", kernel.maker)

    args = cases(*trials.TIMED)[0]
    if kernel.maker == "Triton":  # races show only at size
        problem = disagreement(code(*trials.copied(args, device)), route(*trials.copied(args, device)))
        if problem:
            return wrong(problem)
    speed = _seconds(route, args, device) / _seconds(code, args, device)
    if speed < 1:
        return Verdict("slower", f"torch (the {kernel.maker} kernel has {speed:.2f}x its speed)")
    return Verdict("chosen", f"{kernel.maker}, {speed:.1f}x torch's speed")


def _judge(name: str, device: torch.device, dtype: torch.dtype, quantization: str) -> Verdict:
    try:
        with choice.compiling(False), torch.inference_mode(False), torch.no_grad():
            return _try(name, device, dtype, quantization)
    except Exception as error:
        return Verdict("failed", f"torch (the kernel's check failed: {first_line(error)})")


def _cache_file(device: torch.device, dtype: torch.dtype) -> Path:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    code = code_digest("kernels", "triton fla-core causal-conv1d")
    versions = torch.__version__, torch.version.cuda
    return cache_file("kernels", card, dtype, versions, _interpreting(), choice.mode(), code)


def _read(path: Path) -> dict[str, Verdict]:
    try:
        return {name: Verdict(*fields) for name, fields in json.loads(path.read_text()).items()}
    except (OSError, ValueError, TypeError, AttributeError):  # absent or damaged: check again
        return {}


def _key(name: str, quantization: str) -> str:
    """In the cache. A kernel that serves several formats has other code for each, and so a verdict for each."""
    return f"{name} in {quantization}" if len(KERNELS[name].formats) > 1 else name


def _checked(
    names: list[str], device: torch.device, dtype: torch.dtype, quantization: str, again: bool
) -> dict[str, Verdict]:
    if choice.mode() == "unchecked":
        return {name: Verdict("chosen", f"{KERNELS[name].maker}, unchecked") for name in names}
    path = _cache_file(device, dtype)
    keys = {name: _key(name, quantization) for name in names}
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))  # one rank checks, and the others read
        except (OSError, NotImplementedError) as error:
            log.debug(f"Checking kernels without a lock: {error}")
        verdicts = _read(path)
        # A failure is tried again, since its cause (no compiler, a full card) may have gone.
        due = [name for name, key in keys.items() if again or key not in verdicts or verdicts[key].outcome == "failed"]
        if due:
            log.info(f"Checking {len(due)} kernel(s) on {device}. The verdicts are kept for later runs.")
            verdicts |= {keys[name]: _judge(name, device, dtype, quantization) for name in due}
            torch.cuda.empty_cache()
            try:
                files.write_text(path, json.dumps(verdicts, indent=1))
            except OSError as error:
                log.warning(f"The verdicts cannot be kept ({error}). Set LORATUNE_CACHE to a writable folder.")
    return {name: verdicts[key] for name, key in keys.items()}


def _names(quantization: str, mixer_ops: Collection[str] = ()) -> list[str]:
    return [kernel.name for kernel in kernels_for(quantization, mixer_ops)]


def judge_kernels(
    device: torch.device, dtype: torch.dtype, quantization: str, again: bool = False, mixer_ops: Collection[str] = ()
) -> dict[str, Verdict]:
    """Each op's verdict, from the cache where it has one and `again` is false. Applies nothing."""
    reasons = {name: _ruled_out(name, device, dtype) for name in _names(quantization, mixer_ops)}
    open_names = [name for name, reason in reasons.items() if reason is None]
    checked = _checked(open_names, device, dtype, quantization, again) if open_names else {}
    return {name: Verdict("none", reason) if reason else checked[name] for name, reason in reasons.items()}


def check_kernels(
    device: torch.device, dtype: torch.dtype, quantization: str, mixer_ops: Collection[str] = ()
) -> dict[str, str]:
    """Put in use on `device` the kernels that pass, and return a few words on each op."""
    device = torch.empty(0, device=device).device  # as tensors report it: "cuda" gains its index
    verdicts = judge_kernels(device, dtype, quantization, mixer_ops=mixer_ops)
    fallbacks: dict[str, list[str]] = {}  # ops by cause: a missing compiler is said once
    for name, verdict in verdicts.items():
        choice.kernels.pop((name, device), None)
        if verdict.outcome == "chosen":
            choice.kernels[name, device] = _kernel(name)
        elif verdict.outcome in ("wrong", "failed"):
            fallbacks.setdefault(verdict.text, []).append(name)
    for cause, names in fallbacks.items():
        subject = f"{names[0]} falls" if len(names) == 1 else f"{', '.join(names)} fall"
        log.warning(f"On {device}, {subject} back to {cause}. Run `loratune doctor` for the remedy.")
    return {name: verdict.text for name, verdict in verdicts.items()}


def known_verdicts(device: torch.device, dtype: torch.dtype, quantization: str) -> dict[str, str]:
    """What `check_kernels` would return, as far as the cache knows. Runs nothing, and the card need not exist."""
    unknown = Verdict("none", "checked on first use")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        return dict.fromkeys(_names(quantization), unknown.text)
    reasons = {name: _ruled_out(name, device, dtype) for name in _names(quantization)}
    cached = {} if all(reasons.values()) else _read(_cache_file(device, dtype))
    return {name: reason or cached.get(_key(name, quantization), unknown).text for name, reason in reasons.items()}
