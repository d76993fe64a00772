"""A tuner's current weights, and how work reaches them. They are in one of three states.

Stored: the base model, with an adapter from the disk or with none. In training: the live model, between two steps.
Unsaved: training ended before its first checkpoint.
"""

import json
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from loratune.config import Config
from loratune.data import Examples
from loratune.errors import InputError
from loratune.launch import execute
from loratune.launch.this_process import joined, own_hardware
from loratune.model.adapters import CONFIG_FILE, save_adapter, scale_changes
from loratune.model.adapters.files import rescaled
from loratune.operations.preparation import Preparation
from loratune.placement import Group
from loratune.placement.placed import PlacedModel
from loratune.plan import DataShape, for_one_process
from loratune.runs.adapter import Adapter, StoredRun, find_adapter
from loratune.system.hardware import Hardware
from loratune.train.job import Caller, Job, RunTask, loaded, task_job
from loratune.weights.source import read_json

T = TypeVar("T")

_PLANNED_PROMPT_TOKENS = 1024


class Ready(Protocol):
    """Weights that have been checked, for one evaluation, merge or series of replies."""

    description: str  # names the weights to the user
    run: StoredRun | None  # that made them
    step: int  # of that run, or 0
    can_stream: bool  # whether a task runs in this process alone, and so can call back
    has_replied: bool = False
    is_rescaled: bool = False  # whether they are used at another scale than their files have

    @property
    def prepared(self) -> Preparation:
        """The resolved config, the tokenizer and the model's spec."""

    def score(self, task: Callable[[PlacedModel], T], examples: Examples) -> T:
        """Run a task that reads these examples, on as many devices as suits them."""

    def generate(self, task: Callable[[PlacedModel], T]) -> T:
        """Run a task that generates."""

    def adapter_folder(self) -> AbstractContextManager[Path]:
        """A folder that holds the weights as a PEFT adapter."""


class Current(Protocol):
    config: Config

    def ready(self, keep_loaded: bool = False) -> Ready:
        """Refuses if the weights are gone. With `keep_loaded`, a model that has generated before is used again."""

    def unload(self) -> None:
        """Give back the memory of a model that was kept loaded."""


@contextmanager
def _copy_of_adapter(folder: Path, changes: dict[str, Any]) -> Iterator[Path]:
    """A temporary copy, with these changes to its settings."""
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary)
        for path in folder.glob("adapter_model.*"):
            shutil.copyfile(path, copy / path.name)
        (copy / CONFIG_FILE).write_text(json.dumps(rescaled(read_json(folder / CONFIG_FILE), changes)))
        yield copy


class _FromDisk(Ready):
    can_stream = True

    def __init__(self, config: Config, trained: Adapter | None) -> None:
        self._config = config
        self._trained = trained
        self._adapter = trained
        if trained is None and config.adapter:
            self._adapter = find_adapter(config.adapter)
        self.description = str(self._adapter or f"the base model {config.model}, with no adapter")
        self._scale = scale_changes(config, trained.location) if trained and trained.may_rescale else {}
        self.is_rescaled = bool(self._scale)
        if self._scale:
            self.description += ", rescaled to " + " and ".join(f"{key}={value}" for key, value in self._scale.items())
        self.run = self._adapter.run if self._adapter else None
        self.step = (self._adapter and self._adapter.step) or 0
        self.held = ExitStack()
        self._model: PlacedModel | None = None

    @property
    def has_model(self) -> bool:
        """Until it has, the adapter's files are still to be read, and another run may replace them."""
        return self._model is not None

    @cached_property
    def prepared(self) -> Preparation:
        """Made late, so that a run can be pushed from a machine that lacks its base model."""
        return Preparation(self._config, self._trained, for_training=False)

    def _job(self, hardware: Hardware, data: DataShape, **changes: object) -> Job:
        spec, plan = self.prepared.plan(hardware, data, **changes)
        return Job(spec, replace(plan, compiled=False), self.prepared.base_files(), self.prepared.adapter_location)

    def score(self, task: Callable[[PlacedModel], T], examples: Examples) -> T:
        config = self.prepared.config
        hardware, group = joined(config)
        one_pass = DataShape.of(config.replace(max_steps=None, num_train_epochs=1), examples)
        silent = Caller(record=lambda event: None, wants_stop=lambda: 0)
        job = replace(self._job(hardware, one_pass), first_adapter=self.prepared.first_adapter(examples))
        return execute(partial(task_job, task=task), job, group, silent)

    def generate(self, task: Callable[[PlacedModel], T]) -> T:
        if self._model is None:
            config = self.prepared.config
            hardware, changes = for_one_process(config, own_hardware(config))
            length = min(_PLANNED_PROMPT_TOKENS, self.prepared.unplaced.max_length)
            job = self._job(hardware, DataShape([[length]], 1, length), **changes)
            self._model = self.held.enter_context(loaded(job, Group()))
        return task(self._model)

    def adapter_folder(self) -> AbstractContextManager[Path]:
        if self._adapter is None:
            raise InputError("There is no adapter yet. Call train() first, or open a run with FineTuner.load(folder).")
        if self._scale:
            return _copy_of_adapter(self._adapter.folder, self._scale)
        return nullcontext(self._adapter.folder)


class Stored(Current):
    """With no `adapter`, the config's own `adapter` is used, or else the base model."""

    def __init__(self, config: Config, adapter: Adapter | None = None) -> None:
        self.config = config
        self.adapter = adapter
        self._loaded: _FromDisk | None = None
        self._held = ExitStack()
        weakref.finalize(self, self._held.close)

    def ready(self, keep_loaded: bool = False) -> Ready:
        if not (keep_loaded and self._loaded and self._loaded.has_model):
            self.unload()
            self._loaded = _FromDisk(self.config, self.adapter and self.adapter.verified())
            self._held.enter_context(self._loaded.held)
        return self._loaded

    def unload(self) -> None:
        self._loaded = None
        self._held.close()


def _save_on_first_rank(model: PlacedModel, folder: Path) -> None:
    if model.group.rank == 0:
        save_adapter(model.network, folder)


class InTraining(Current, Ready):
    """It lasts as long as one call of `on_step`."""

    def __init__(self, prepared: Preparation, run: StoredRun, step: int, run_task: RunTask, can_stream: bool) -> None:
        self._prepared = prepared
        self.config = prepared.config
        self.description = f"the weights in training, after step {step:,}"
        self.run = run
        self.step = step
        self.can_stream = can_stream
        self._run_task = run_task

    @property
    def prepared(self) -> Preparation:
        return self._prepared

    def ready(self, keep_loaded: bool = False) -> Ready:
        return self

    def unload(self) -> None:
        """The model is the loop's."""

    def score(self, task: Callable[[PlacedModel], T], examples: Examples) -> T:
        return self._run_task(task)

    def generate(self, task: Callable[[PlacedModel], T]) -> T:
        return self._run_task(task)

    @contextmanager
    def adapter_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            self._run_task(partial(_save_on_first_rank, folder=Path(folder)))
            yield Path(folder)


@dataclass
class Unsaved(Current):
    config: Config

    def ready(self, keep_loaded: bool = False) -> Ready:
        raise InputError(
            f"Training left no checkpoint in {self.config.output_dir}, so its weights are gone. Call train() again, "
            "or make a new FineTuner to use the base model."
        )

    def unload(self) -> None:
        """Nothing is loaded."""
