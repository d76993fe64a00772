"""What a process is asked to do, and the loaded model that it does it on."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from loratune.data import Examples
from loratune.model.spec import ModelSpec
from loratune.objectives.rewards.scores import Replies, Score, Scores
from loratune.placement import Group
from loratune.placement.placed import PlacedModel, placed
from loratune.plan import Plan
from loratune.runs.metrics import Event

T = TypeVar("T")
# Work for a loaded model. A task and its result may travel between processes, so both can be pickled.
Task = Callable[[PlacedModel], Any]
RunTask = Callable[[Task], Any]


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    plan: Plan
    weight_files: list[Path]
    adapter: str | None = None  # the values to start from
    examples: Examples | None = None
    evaluation: Examples | None = None
    checkpoint: Path | None = None
    samples: list[int] = field(default_factory=list)  # examples whose replies the report shows
    first_adapter: str | None = None  # that the run started from: with the base, it is the reference
    lends_model: bool = False  # to the user's `on_step`, after each step
    lends_after_evaluations: bool = False


def _no_functions(replies: Replies) -> Scores:
    raise NotImplementedError("this caller has no functions to score replies with")


@dataclass(frozen=True)
class Caller:
    """The way back to the user's process, which may be this one."""

    record: Callable[[Event], None]
    wants_stop: Callable[[], int]  # a signal's number, or 0
    # Between two steps, lends the model to the user's process: it gets a way to run tasks, until the call returns.
    lend: Callable[[RunTask], None] = lambda run_task: None
    score: Score = _no_functions  # with the user's functions, which never leave that process


def loaded(job: Job, group: Group) -> AbstractContextManager[PlacedModel]:
    """The job's model, for as long as the context lasts."""
    return placed(job.spec, job.plan, job.weight_files, job.adapter, job.first_adapter, group)


def task_job(job: Job, group: Group, caller: Caller, task: Callable[[PlacedModel], T]) -> T:
    """Load the model for one task."""
    with loaded(job, group) as model:
        return task(model)
