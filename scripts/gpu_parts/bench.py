"""What every part is given, and what it gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]  # a piece of the JSON file


@dataclass(frozen=True)
class Bench:
    folder: Path  # for models and runs
    tiny: bool  # toy models and short rows
    devices: int
    device: str

    @property
    def on_card(self) -> bool:
        return self.device == "cuda"

    @property
    def half(self) -> str:
        """The 16-bit dtype that a run would choose."""
        import torch

        return "bf16" if not self.on_card or torch.cuda.get_device_capability() >= (8, 0) else "fp16"

    def tokens(self, count: int) -> int:
        """`count`, or a few for a toy model."""
        return min(count, 8) if self.tiny else count
