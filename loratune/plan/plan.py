"""What the planner decides, and how it is shown."""

from dataclasses import asdict, dataclass, field, replace
from html import escape
from itertools import groupby
from typing import Any

from loratune.system.sizes import format_size

FORMAT = 1
MLP_SLICE_TOKENS = 2048
IN_LOCKSTEP = ("ddp", "fsdp")  # the strategies that have a process for each device

Row = tuple[str, str]  # a label and its text


@dataclass(frozen=True)
class Tiers:
    """The offload placement's share of each memory."""

    layer_homes: list[str]  # device, host or disk
    tables_on_disk: bool  # the embedding and the head
    input_bytes: dict[str, int]  # each device's layer inputs, by tier
    moved_bytes: int  # to, from and between the devices, a step


@dataclass(frozen=True)
class Plan:
    """Where a run's weights live, how its steps are cut up, and what that takes."""

    strategy: str
    processes: int
    devices: list[str]  # this node's, in rank order or in layer order
    micro_batch_tokens: int
    recomputed_layers: int
    mlp_slice_tokens: int | None  # a long micro-batch runs in pieces of this many
    memory: dict[str, int]  # tensors on the fullest device, by use
    budget_bytes: int
    reserve_bytes: int
    host_bytes: int
    disk_bytes: int = 0
    device_map: dict[str, str] = field(default_factory=dict)  # in accelerate's format
    tiers: Tiers | None = None
    # Each device's saved layer inputs by tier, where micro-batches run one after another. Empty if none leaves.
    spilled_inputs: dict[str, int] = field(default_factory=dict)
    pinned_bytes: int = 0  # among `host_bytes`
    dtype: str = "fp32"
    quantization: str = "none"
    compiled: bool = False
    keeps_attention: bool = False  # a recomputed layer holds its attention's output, and does not attend again
    reason: str = ""
    rejected: dict[str, str] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # By arithmetic. A stored plan may lack both, and one with no data set lacks the second.
    estimated_step_seconds: float | None = None
    estimated_run_seconds: float | None = None

    @property
    def device_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def spare_bytes(self) -> int:
        return self.budget_bytes - self.reserve_bytes - self.device_bytes

    @property
    def in_lockstep(self) -> bool:
        """Whether the placement runs in a process group."""
        return self.strategy in IN_LOCKSTEP

    @property
    def shards_weights(self) -> bool:
        """Whether no rank can run the model without the others."""
        return self.strategy == "fsdp"

    @property
    def cards_in_use(self) -> list[str]:
        """This node's. There are none on a CPU."""
        names = self.device_map.values() if self.device_map else self.devices
        return [name for name in dict.fromkeys(names) if name != "cpu"]

    @property
    def cards(self) -> int:
        """How many are in use, over all nodes."""
        return self.processes if self.in_lockstep and self.cards_in_use else len(self.cards_in_use)

    @property
    def reads_disk_every_step(self) -> bool:
        return self.tiers is not None and "disk" in self.tiers.layer_homes

    def leaner(self, longest: int, layers: int) -> "Plan | None":
        """The next plan to try when a step runs out of memory. `layers` is how many can be recomputed."""
        if self.micro_batch_tokens > longest:
            return replace(self, micro_batch_tokens=max(longest, self.micro_batch_tokens // 2))
        if self.recomputed_layers < layers:
            return replace(self, recomputed_layers=layers)
        if self.keeps_attention:
            return replace(self, keeps_attention=False)
        if self.mlp_slice_tokens is None and longest > MLP_SLICE_TOKENS:
            return replace(self, mlp_slice_tokens=MLP_SLICE_TOKENS)
        return None

    def work_summary(self) -> str:
        summary = f"micro-batches of up to {self.micro_batch_tokens:,} tokens, "
        summary += f"{self.recomputed_layers} layers recomputed"
        if self.keeps_attention:
            summary += " but for their attention"
        if self.mlp_slice_tokens:
            summary += f", in pieces of {self.mlp_slice_tokens:,}"
        if self.spilled_inputs:
            summary += ", their inputs kept off the device"
        return summary

    def time_summary(self) -> str | None:
        """As in `about 2.1 s a step, and 35 minutes for all steps`."""
        if self.estimated_step_seconds is None:
            return None
        summary = f"about {_two_digits(self.estimated_step_seconds):g} s a step"
        if self.estimated_run_seconds is not None:
            summary += f", and {_duration(self.estimated_run_seconds)} for all steps"
        return summary

    def to_dict(self) -> dict[str, Any]:
        """As `plan --json` prints it and plan.json holds it."""
        return {"format": FORMAT, **asdict(self), "device_bytes": self.device_bytes, "cards": self.cards}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Plan":
        """A key that a stored plan lacks takes its default, and an unknown one is left out."""
        known = {key: value for key, value in values.items() if key in cls.__dataclass_fields__}
        if known.get("tiers"):
            known["tiers"] = Tiers(**known["tiers"])
        return cls(**known)

    def rows(self) -> list[Row]:
        """The plan as a two-column table."""
        rows = self._choice_rows() + self._memory_rows() + self._layer_rows()
        rows += [(f"Not {strategy}", why) for strategy, why in self.rejected.items()]
        for verdict in dict.fromkeys(self.kernels.values()):
            ops = [op for op, own in self.kernels.items() if own == verdict]
            rows.append(("Kernels", f"{', '.join(ops)}: {verdict}"))
        rows += [("Note", note) for note in self.notes]
        rows += [("Warning", warning) for warning in self.warnings]
        return rows

    def _choice_rows(self) -> list[Row]:
        processes = "1 process" if self.processes == 1 else f"{self.processes} processes"
        rows = [
            ("Strategy", f"{self.strategy}: {processes} on {', '.join(dict.fromkeys(self.devices))}"),
            ("Why", self.reason),
            ("Precision", f"{self.dtype}, quantization {self.quantization}"),
            ("Work", self.work_summary() + (", element-wise ops compiled" if self.compiled else "")),
        ]
        time = self.time_summary()
        if time:
            rows.append(("Time", f"{time} (an estimate)"))
        return rows

    def _memory_rows(self) -> list[Row]:
        pinned = f", of which {format_size(self.pinned_bytes)} are pinned" if self.pinned_bytes else ""
        return [
            ("Fullest device", f"{format_size(self.device_bytes)} of {format_size(self.budget_bytes)}"),
            *((f"  {use}", format_size(size)) for use, size in self.memory.items()),
            ("  reserve", f"{format_size(self.reserve_bytes)} more, for the runtime and fragmentation"),
            ("Host memory", format_size(self.host_bytes) + pinned),
            ("Disk", format_size(self.disk_bytes)),
        ]

    def _layer_rows(self) -> list[Row]:
        rows = []
        for device, group in groupby(self.device_map, self.device_map.get):
            names = list(group)
            rows.append((f"On {device}", names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"))
        tiers = self.tiers
        if tiers:
            layers = ", ".join(f"{tiers.layer_homes.count(tier)} on the {tier}" for tier in ("device", "host", "disk"))
            if tiers.tables_on_disk:
                layers += "; embedding and head on the disk"
            rows += [("Layers", layers), ("Moved a step", format_size(tiers.moved_bytes))]
        inputs = self.spilled_inputs or (tiers and tiers.input_bytes)
        if inputs:
            shares = ", ".join(f"{format_size(size)} on the {tier}" for tier, size in inputs.items())
            rows.append(("Layer inputs", shares + (", for each device" if len(self.devices) > 1 else "")))
        return rows

    def __repr__(self) -> str:
        rows = self.rows()
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {text}" for name, text in rows)

    def _repr_html_(self) -> str:
        style = 'style="text-align:left;white-space:pre-wrap"'
        rows = (
            f"<tr><th {style}>{escape(name)}</th><td {style}>{escape(text)}</td></tr>" for name, text in self.rows()
        )
        return f"<table>{''.join(rows)}</table>"


def _two_digits(value: float) -> float:
    """An estimate has no more."""
    return float(f"{value:.2g}")


def _duration(seconds: float) -> str:
    import humanize

    if seconds < 60:
        return "under a minute"
    unit, unit_seconds = ("minutes", 60) if seconds < 10 * 3600 else ("hours", 3600)
    rounded = round(_two_digits(seconds / unit_seconds)) * unit_seconds
    return humanize.precisedelta(rounded, minimum_unit=unit, suppress=["months", "years"], format="%.0f")
