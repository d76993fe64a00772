"""`loratune doctor`: what is wrong with this machine, and the remedy.

Whatever needs torch runs in child processes (probes.py), so that a failed import, a crash or a hang is a finding.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from loratune.doctor import machine
from loratune.doctor.finding import Finding

_REINSTALL = "Reinstall it: pip install --force-reinstall --no-deps {}"
_COLLECTIVE_REMEDY = (
    "Run again with NCCL_DEBUG=INFO. Try NCCL_P2P_DISABLE=1, and name the network interface in NCCL_SOCKET_IFNAME "
    "(GLOO_SOCKET_IFNAME with no GPU). Until then, `strategy: device_map` uses several cards with no collective."
)


def _probe_environment() -> dict[str, str]:
    root = str(Path(__file__).parents[2])  # a checkout that is not installed works too
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
    return os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": path}  # importing bitsandbytes may contact the Hub


def _wait_for(children: list[subprocess.Popen[bytes]], seconds: float) -> int | None:
    """The first failure's exit status, 0 once all have succeeded, or None if time runs out."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        statuses = [child.poll() for child in children]
        failures = [status for status in statuses if status]
        if failures:
            return failures[0]
        if None not in statuses:
            return 0
        time.sleep(0.05)
    return None


def _last_line(output: IO[str]) -> str:
    output.seek(0)
    lines = output.read().strip().splitlines()
    return lines[-1] if lines else "no message"


def run_probes(name: str, calls: list[list[str]], seconds: float, remedy: str) -> list[Finding]:
    """Run probes side by side. Returns what they found, and a problem if one of them did not finish."""
    with ExitStack() as stack:
        report = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "findings"
        report.touch()
        output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        children = []
        for call in calls:
            command = [sys.executable, "-P", "-m", "loratune.doctor.probes", str(report), *call]
            child = subprocess.Popen(command, stdout=output, stderr=output, env=_probe_environment())
            stack.enter_context(child)
            stack.callback(child.kill)
            children.append(child)

        status = _wait_for(children, seconds)
        findings = [Finding(*json.loads(line)) for line in report.read_text().splitlines()]
        if status == 0:
            return findings
        if status is None:
            detail = f"no answer in {seconds:g} s"
        elif status < 0:
            detail = f"killed by signal {-status}: {_last_line(output)}"
        else:
            detail = _last_line(output)
        return [*findings, Finding(name, "problem", detail, remedy)]


def collective(cards: int, seconds: float = 90) -> list[Finding]:
    """Sum a tensor over one process for each card, or with no card over two."""
    size = cards or 2
    calls = [["collective", str(rank), str(size)] for rank in range(size)]
    return run_probes("collective", calls, seconds, _COLLECTIVE_REMEDY)


def examine() -> Iterator[Finding]:
    """Every finding, each as soon as it is made."""
    yield from machine.versions()
    yield machine.linux_kernel()
    yield machine.shared_memory()
    yield machine.memory()
    yield machine.compilers()
    with suppress(FileNotFoundError):  # the working directory may have been removed
        yield machine.disk(Path.cwd())
    yield machine.caches()

    found = run_probes("torch", [["torch"]], 120, _REINSTALL.format("torch"))
    yield from found
    if any(finding.name == "torch" and finding.status == "problem" for finding in found):
        yield Finding("other checks", "warning", "skipped: libraries, kernels and the collective", "Mend torch first.")
        return
    yield from run_probes("libraries", [["libraries"]], 180, _REINSTALL.format("transformers peft accelerate"))
    remedy = "Only `nf4` and `adamw_8bit` need it. " + _REINSTALL.format("bitsandbytes")
    yield from run_probes("bitsandbytes", [["bitsandbytes"]], 120, remedy)
    yield from run_probes("kernels", [["kernels"]], 600, "Set LORATUNE_KERNELS=torch to train without them.")
    cards = sum(finding.name.startswith("cuda:") for finding in found)
    if cards > 1:
        yield from run_probes("links", [["links"]], 120, "Check the cards with `nvidia-smi` and `dmesg`.")
    yield from collective(cards)
