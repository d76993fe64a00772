"""One reply while it is being written."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from loratune.errors import RunError
from loratune.generate.stops import Stops


@dataclass(eq=False)
class Sample:
    prompt: Sequence[int]
    seed: int
    limit: int  # on its new tokens
    ids: list[int] = field(default_factory=list)
    has_ended: bool = False  # at a stop

    @property
    def is_done(self) -> bool:
        return self.has_ended or len(self.ids) == self.limit

    def add(self, token: int, is_finite: bool, stops: Stops) -> None:
        if not is_finite:
            raise RunError(
                "The model's logits are not finite, so no token can be picked. In fp16, try `dtype: bf16` or "
                "`dtype: fp32`. If training diverged, use an earlier checkpoint or a lower learning rate."
            )
        self.ids.append(token)
        self.has_ended = stops.end(self.ids)

    def restart(self) -> None:
        self.ids = []
        self.has_ended = False
