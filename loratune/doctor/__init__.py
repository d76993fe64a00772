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

from loratune.doctor import machine
from loratune.doctor.finding import Finding

_REINSTALL = "Reinstall it: pip install --force-reinstall --no-deps {}"
_COLLECTIVE_REMEDY = (
    "Run again with NCCL_DEBUG=INFO. Try NCCL_P2P_DISABLE=1, and name the network interface in NCCL_SOCKET_IFNAME "
    "(GLOO_SOCKET_IFNAME with no GPU). Until then, `strategy: device_map` uses several cards with no collective."
)


def run_probes(name: str, calls: list[list[str]], seconds: float, remedy: str) -> list[Finding]:
    """Run probes side by side. Returns what they found, and a problem if one of them did not finish."""
    root = str(Path(__file__).parents[2])  # a checkout that is not installed works too
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": path}  # importing bitsandbytes may contact the Hub
    with ExitStack() as stack:
        report = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "findings"
        report.touch()
        output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        children = []
        for call in calls:
            command = [sys.executable, "-P", "-m", "loratune.doctor.probes", str(report), *call]
            children.append(stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output, env=env)))
            stack.callback(children[-1].kill)
        deadline = time.monotonic() + seconds
        while None in (codes := [child.poll() for child in children]) and not any(codes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        findings = [Finding(*json.loads(line)) for line in report.read_text().splitlines()]
        if code := next(filter(None, codes), 0):
            output.seek(0)
            last = next(reversed(output.read().strip().splitlines()), "no message")
            findings.append(Finding(name, "problem", last if code > 0 else f"killed by signal {-code}: {last}", remedy))
        elif None in codes:
            findings.append(Finding(name, "problem", f"no answer in {seconds:g} s", remedy))
    return findings


def collective(cards: int, seconds: float = 90) -> list[Finding]:
    size = cards or 2
    calls = [["collective", str(rank), str(size)] for rank in range(size)]
    return run_probes("collective", calls, seconds, _COLLECTIVE_REMEDY)


def examine() -> Iterator[Finding]:
    yield from machine.versions()
    yield from (machine.linux_kernel(), machine.shared_memory(), machine.memory(), machine.compilers())
    with suppress(FileNotFoundError):  # the working directory may have been removed
        yield machine.disk(Path.cwd())

    found = run_probes("torch", [["torch"]], 120, _REINSTALL.format("torch"))
    yield from found
    if any(finding.name == "torch" and finding.status == "problem" for finding in found):
        yield Finding("other checks", "warning", "skipped: libraries, kernels and the collective", "Mend torch first.")
        return
    yield from run_probes("libraries", [["libraries"]], 180, _REINSTALL.format("transformers peft accelerate"))
    remedy = "Only `nf4` and `adamw_8bit` need it. " + _REINSTALL.format("bitsandbytes")
    yield from run_probes("bitsandbytes", [["bitsandbytes"]], 120, remedy)
    yield from run_probes("kernels", [["kernels"]], 600, "Set LORATUNE_KERNELS=torch to train without them.")
    yield from collective(sum(finding.name.startswith("cuda:") for finding in found))
