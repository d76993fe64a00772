"""What a run reports as it goes. Each step and each evaluation is a line of metrics.jsonl."""

from dataclasses import asdict, dataclass, field

# As JSON has it, and as `on_step` gets it. None stands for a value that is not finite.
Line = dict[str, float | None]

CUT_SHARE = "cut_share"  # of sampled replies, those that reached `max_new_tokens`
NO_SIGNAL_SHARE = "no_signal_share"  # of their groups, those whose rewards are all equal


@dataclass(frozen=True)
class Started:
    """The model is loaded, and training goes on after this step."""

    step: int


@dataclass(frozen=True)
class StepMetrics:
    step: int
    loss: float | None  # None if the step was skipped
    grad_norm: float | None  # before clipping
    learning_rate: float
    tokens: int
    target_tokens: int
    seconds: float  # since the step before
    peak_memory_bytes: int = 0
    of_objective: dict[str, float] = field(default_factory=dict)

    def to_line(self) -> Line:
        line = asdict(self)
        line |= line.pop("of_objective")
        if self.loss is None:
            line["skipped"] = True
        return line


@dataclass(frozen=True)
class EvaluationMetrics:
    step: int
    loss: float | None
    of_objective: dict[str, float] = field(default_factory=dict)

    def to_line(self) -> Line:
        # The prefix keeps them apart from the step's metrics of the same names.
        own = {f"eval_{name}": value for name, value in self.of_objective.items()}
        return {"step": self.step, "eval_loss": self.loss, **own}


Metrics = StepMetrics | EvaluationMetrics
Event = Started | Metrics
