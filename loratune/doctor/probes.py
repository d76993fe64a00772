"""The checks that need torch. Each runs in a process of its own and appends its findings to a file."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from loratune.doctor.finding import Finding, advice
from loratune.system.hardware import driver_cards
from loratune.system.sizes import MB, format_size

if TYPE_CHECKING:
    import torch

_KERNEL_REMEDIES = {
    "wrong": "Training stays right without it. Please report this, with the output of `loratune doctor --json`.",
    "failed": "Free the card's memory, and install a C compiler and the Triton version that torch requires.",
}


def _no_cards(built_for: str | None) -> Finding:
    cards = driver_cards()
    if not cards:
        return Finding("cards", "ok", "none, so training runs on the CPU")
    if not built_for:
        remedy = "Install a CUDA build: pip uninstall torch, then follow https://pytorch.org/get-started"
        return Finding("cards", "problem", f"the driver lists {cards[0]}, but this torch is CPU-only", remedy)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return Finding("cards", "warning", f"CUDA_VISIBLE_DEVICES={visible!r} hides them", "Unset it to use them.")
    remedy = f"Check CUDA_VISIBLE_DEVICES. Update the driver to one for CUDA {built_for}, or install an older build."
    return Finding("cards", "problem", f"the driver lists {cards[0]}, but torch cannot use it", remedy)


def _locked_memory_limit() -> str:
    try:
        import resource
    except ImportError:
        return "this system has no ulimit"
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return f"ulimit -l is {'unlimited' if limit == resource.RLIM_INFINITY else format_size(limit)}"


def _pinned_memory() -> Finding:
    import torch

    locked = _locked_memory_limit()
    remedy = (
        "`offload` copies from pinned memory. Raise `ulimit -l` (Docker: --ulimit memlock=-1); check the PCIe slot."
    )
    if not torch.cuda.is_available():
        return Finding("pinned memory", "ok", f"not needed without a card; {locked}")
    try:
        pinned = torch.empty(256 * MB, dtype=torch.uint8, pin_memory=True)
        on_card = pinned.cuda()
        start = time.perf_counter()
        on_card.copy_(pinned)
        speed = len(pinned) / (time.perf_counter() - start)
    except RuntimeError as error:
        return Finding("pinned memory", "warning", f"{str(error).splitlines()[0]}; {locked}", remedy)
    return advice("pinned memory", speed > 4096 * MB, f"{format_size(speed)}/s to the card; {locked}", remedy)


def _card(index: int) -> Finding:
    import torch

    name = f"cuda:{index}"
    card = torch.cuda.get_device_properties(index)
    detail = f"{card.name}, sm{card.major}{card.minor}, trains in {'bf16' if card.major >= 8 else 'fp16'}"
    try:
        torch.ones(1, device=name).item()
        free, total = torch.cuda.mem_get_info(index)
    except RuntimeError as error:
        remedy = "Stop the card's other processes, or install a torch build that supports it."
        return Finding(name, "problem", f"{detail}: {str(error).splitlines()[0]}", remedy)
    detail += f", {format_size(free)} of {format_size(total)} free"
    return advice(name, free > total / 2, detail, "Other processes hold most of it; nvidia-smi lists them.")


def probe_torch() -> Iterator[Finding]:
    """torch's build, each card that it sees or why it sees none, and pinned memory."""
    import torch

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    yield Finding("torch", "ok", f"{torch.__version__}, {build}, CPU with {torch.backends.cpu.get_cpu_capability()}")
    if torch.cuda.is_available():
        yield from map(_card, range(torch.cuda.device_count()))
    else:
        yield _no_cards(torch.version.cuda)
    yield _pinned_memory()


def probe_links() -> Iterator[Finding]:
    """A copy each way between every two cards."""
    import torch

    from loratune.system.links import LINK_REMEDY, broken_link

    fault = broken_link([f"cuda:{index}" for index in range(torch.cuda.device_count())])
    if fault:
        yield Finding("links", "problem", fault, LINK_REMEDY)
    else:
        yield Finding("links", "ok", "copies between the cards arrive whole")


def probe_libraries() -> Iterator[Finding]:
    from loratune.kernels.choosing.agreement import first_line

    members = {"transformers": "LlamaForCausalLM", "accelerate": "utils", "peft": "PeftModel"}  # they import lazily
    for name, member in members.items():
        try:
            getattr(importlib.import_module(name), member)
        except Exception as error:
            while error.__cause__ and isinstance(error.__cause__, Exception):  # transformers wraps the real one
                error = error.__cause__
            yield Finding(name, "problem", first_line(error), f"Reinstall {name}, or the package that the error names.")
        else:
            yield Finding(name, "ok", "imports")


def _devices() -> list["torch.device"]:
    """One card of each kind, or the CPU."""
    import torch

    if not torch.cuda.is_available():
        return [torch.device("cpu")]
    kinds: dict[str, torch.device] = {}
    for index in range(torch.cuda.device_count()):
        kinds.setdefault(torch.cuda.get_device_name(index), torch.device("cuda", index))
    return list(kinds.values())


def probe_bitsandbytes() -> Iterator[Finding]:
    """Weights go to NF4 and back on each kind of device."""
    import torch

    from loratune.kernels.choosing.agreement import relative_error
    from loratune.kernels.matrices.formats import Format

    for device in _devices():
        weight = torch.randn(64, 256, device=device)
        layout = Format("nf4", 64, 256, torch.float32)
        matrix = layout.view(torch.empty(layout.nbytes, dtype=torch.uint8, device=device))
        matrix.store(0, weight)
        error = relative_error(matrix.tile(0, 64, torch.float32), weight)
        if not error < 0.11:  # NF4 itself loses about 0.09 of normal weights
            raise RuntimeError(f"NF4 on {device} has a relative error of {error:.2f}")
        yield Finding("bitsandbytes", "ok", f"NF4 works on {device}")


def _int8_product(device: "torch.device") -> Finding:
    """torch's own int8 product, against the same in floats."""
    import torch

    from loratune.kernels.choosing import trials
    from loratune.kernels.choosing.agreement import disagreement
    from loratune.kernels.matrices import int8
    from loratune.kernels.support import assuming, support

    native = support(device)
    args = trials.Inputs(device, torch.float32).scaled_product(*trials.AWKWARD[0])[0]
    with assuming(replace(native, int8=False)):
        expected = int8.scaled_product(*args)
    wrong = disagreement(int8.scaled_product(*args), expected)
    if wrong:
        return Finding("int8", "problem", f"{device}: torch's product has {wrong}", "Avoid `quantization: int8`.")
    return Finding("int8", "ok", f"{device}: {'native products' if native.int8 else 'saves memory, not time'}")


def probe_kernels() -> Iterator[Finding]:
    """The first-use check, made afresh, in the dtype that each kind of device trains in."""
    import torch

    from loratune.kernels.choosing.first_use import judge_kernels
    from loratune.kernels.support import support

    torch.backends.cuda.enable_cudnn_sdp(False)  # as in the runs that will read these verdicts
    for device in _devices():
        native = support(device)
        dtype = native.product_dtype(torch.bfloat16 if native.bf16 else torch.float16)
        for name, verdict in judge_kernels(device, dtype, "int8", again=True).items():
            remedy = _KERNEL_REMEDIES.get(verdict.outcome, "")
            yield advice(name, not remedy, f"{device}: {verdict.text}", remedy)
        yield _int8_product(device)


def probe_collective(rank: int, size: int, meeting: Path) -> Iterator[Finding]:
    """One rank's part in a sum over all. They find each other through the file `meeting`."""
    import torch
    import torch.distributed as dist

    card = torch.device("cuda", rank) if torch.cuda.is_available() else None
    backend = "nccl" if card else "gloo"
    dist.init_process_group(backend, meeting.as_uri(), world_size=size, rank=rank, device_id=card)
    values = torch.full((2**20,), rank + 1.0, device=card)
    dist.all_reduce(values)
    if not (values == size * (size + 1) / 2).all():
        raise RuntimeError(f"rank {rank} received a wrong sum")
    dist.destroy_process_group()
    if rank == 0:
        yield Finding("collective", "ok", f"{backend} sums across {size} process(es)")


def main(report: str, name: str, *args: str) -> None:
    """Run the probe `name`, and append its findings to the file `report`."""
    probes: dict[str, Callable[[], Iterator[Finding]]] = {
        "torch": probe_torch,
        "links": probe_links,
        "libraries": probe_libraries,
        "bitsandbytes": probe_bitsandbytes,
        "kernels": probe_kernels,
        "collective": lambda: probe_collective(int(args[0]), int(args[1]), Path(report).with_name("meeting")),
    }
    for finding in probes[name]():
        with open(report, "a") as file:  # one at a time, so that a crash loses none
            print(json.dumps(finding), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
