"""The machine itself, and each kernel on it."""

import torch

from gpu_parts.bench import Bench, Result
from loratune.doctor import machine, probes
from loratune.kernels.choosing.first_use import judge_kernels
from loratune.model.spec import DTYPES


def findings(bench: Bench) -> Result:
    """Only a broken link fails it. A missing library shows in the parts that need it."""
    links = list(probes.probe_links()) if bench.on_card and bench.devices > 1 else []
    found = [*machine.versions(), *probes.probe_torch(), *links]
    return {
        "ok": all(link.status == "ok" for link in links),
        "findings": [f"{finding.status}: {finding.name}: {finding.detail}" for finding in found],
    }


def kernels(bench: Bench, formats: tuple[str, ...], dtype: str | None) -> Result:
    """The first-use check's verdicts for each format, by default in the dtype that a run would choose."""
    # The last card, which is not the current one if there are two.
    device = torch.device(f"cuda:{bench.devices - 1}" if bench.on_card else "cpu")
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in the runs that will read these verdicts
    by_format = {name: judge_kernels(device, DTYPES[dtype or bench.half], name) for name in formats}
    torch.backends.cuda.enable_cudnn_sdp(True)
    outcomes = {verdict.outcome for verdicts in by_format.values() for verdict in verdicts.values()}
    texts = {name: {op: verdict.text for op, verdict in verdicts.items()} for name, verdicts in by_format.items()}
    return {"ok": not outcomes & {"wrong", "failed"}, "verdicts": texts}
