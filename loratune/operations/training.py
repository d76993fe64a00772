"""A training run as its caller sees it: claim the folder, start or resume the job, and finish."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from loratune.config import Config
from loratune.data import Examples, announce
from loratune.data.readers.rows import plural
from loratune.data.steps import Steps
from loratune.errors import EndTraining, InputError, OutOfMemory, RunError, Stopped
from loratune.export import hub
from loratune.launch import execute
from loratune.launch.this_process import joined
from loratune.objectives import make_objective
from loratune.operations import using
from loratune.operations.current import Current, InTraining, Stored, Unsaved
from loratune.operations.preparation import Preparation
from loratune.operations.scoring import RunScoring
from loratune.operations.signals import StopRequest
from loratune.placement.memory import reset_peaks
from loratune.plan import DataShape
from loratune.report.card import model_card
from loratune.report.observers import Observer, make_observers
from loratune.report.page import write_report
from loratune.report.result import Result
from loratune.report.trackers import check_trackers
from loratune.runs.adapter import StoredRun, find_adapter
from loratune.runs.checkpoints import read_state
from loratune.runs.folder import RunFolder, writing
from loratune.runs.history import Sample, latest, read_history, step_of_line
from loratune.runs.identity import Start, how_to_start
from loratune.runs.locations import current_place
from loratune.runs.metrics import Event, Metrics, Started
from loratune.runs.record import RunRecord
from loratune.system import caches
from loratune.system.terminal import log
from loratune.train.batches import example_count
from loratune.train.job import Caller, Job, RunTask
from loratune.train.lending import end_run
from loratune.train.loop import train_job
from loratune.train.samples import choose_samples
from loratune.train.selection import check_selection, is_out_of_patience

OnStep = Callable[[dict[str, Any]], object]
MakeCurrent = Callable[[Current, StoredRun], None]


def _record_of(
    prepared: Preparation, examples: Examples, evaluation: Examples | None, function_contents: dict[str, str | None]
) -> RunRecord:
    """What tells this run from any other."""
    config = prepared.config
    return RunRecord(
        total_steps=Steps(config, example_count(examples, make_objective(config))).total,
        contents={
            "model": prepared.model_digest(),
            "adapter": prepared.adapter.digest if prepared.adapter else None,
            "data": examples.fingerprint,
            "evaluation data": evaluation.fingerprint if evaluation else None,
            **function_contents,
        },
        config=config.storable(),
        data={"train": examples.counts, "eval": evaluation.counts if evaluation else None},
        plain_text=examples.is_plain_text,
        place=current_place(Path(config.output_dir)),
    )


class Training:
    """Making one prepares the data and the plan, and writes nothing to `output_dir`."""

    def __init__(
        self, config: Config, on_step: OnStep | None, make_current: MakeCurrent, with_evaluations: bool
    ) -> None:
        """`make_current` is told of the weights as they change: at each step, and when training ends in any way."""
        self._on_step = on_step
        self._make_current = make_current
        self._observers: list[Observer] = []
        self._stop = StopRequest()
        self._step = 0  # that the loop has reached
        self._last_metrics: Metrics | None = None
        self._error_in_on_step: BaseException | None = None

        hardware, self._group = joined(config)
        check_trackers(config)
        caches.size_limit()  # refuses a wrong LORATUNE_CACHE_LIMIT now, not in the middle of the run
        if config.hub_model_id:
            self._group.from_first(partial(hub.check_access, config.hub_model_id))
        reset_peaks()

        self._prepared = prepared = Preparation(config)
        self._folder = RunFolder(Path(config.output_dir))
        examples, evaluation = prepared.examples()
        self._config = prepared.config
        check_selection(self._config, evaluation)
        announce(examples, evaluation)

        def try_functions() -> dict[str, str | None]:
            self._scoring = RunScoring(prepared, examples, evaluation)
            return self._scoring.contents()

        function_contents = self._group.from_first(try_functions)  # only rank 0 ever calls them
        spec, plan = prepared.plan(hardware, DataShape.of(self._config, examples, evaluation))
        self._job = Job(
            spec,
            plan,
            prepared.base_files(),
            prepared.adapter_location,
            examples,
            evaluation,
            samples=choose_samples(config.sample_replies, plan, evaluation or examples),
            first_adapter=prepared.adapter_location,
            lends_model=self._group.from_first(lambda: on_step is not None),
            lends_after_evaluations=self._group.from_first(lambda: on_step is not None and with_evaluations),
        )
        self._record = _record_of(prepared, examples, evaluation, function_contents)
        self._run = StoredRun(self._folder.path.resolve(), self._record)

    def to_the_end(self) -> Result:
        """Train, resume or find the run finished. Every rank calls this."""
        group = self._group
        with ExitStack() as stack:
            group.from_first(lambda: stack.enter_context(self._folder.locked()))
            if group.from_first(self._begin):
                self._train()
            else:
                self._make_current(self._saved_weights(self._folder.path), self._run)
            result = Result(self._folder.path, group.from_first(self._folder.final_metrics))
        if self._config.hub_model_id:
            group.from_first(partial(self._push, self._config.hub_model_id))
        return result

    def _begin(self) -> bool:
        """Make the folder this run's. Returns whether there is training to do."""
        folder = self._folder
        start = how_to_start(folder.path, self._record, self._config.overwrite)
        is_finished = start is Start.FINISHED
        if start is not Start.AFRESH:
            self._scoring.warn_of_changed_code()
        if not is_finished:
            with writing(folder.path):
                folder.remove_leftovers()
                if start is Start.AFRESH:
                    folder.start_afresh(self._record, self._config, self._prepared.tokenizer)
                elif start is Start.RESUME:
                    folder.resume(self._record, self._config)
                else:
                    is_finished = folder.take_back(self._record)
                folder.describe(self._config, self._job.plan)
                if is_finished:
                    write_report(folder.path)
        if is_finished:
            log.info(f"The run in {folder.path} is finished. Raise `num_train_epochs` or `max_steps` to continue it.")
            return False

        plan = self._job.plan
        log.info(f"Plan: {plan.strategy}, {plan.dtype}, {plan.work_summary()}. {plan.reason}")
        estimate = plan.time_summary()
        if estimate:
            log.info(f"Estimated: {estimate}.")
        for note in plan.notes:
            log.info(note)
        for warning in plan.warnings:
            log.warning(warning)
        assert self._job.examples is not None
        self._prepared.warn_of_untrained_tokens(self._job.examples)
        if start is Start.AFRESH:
            log.info(f"Starting from {self._prepared.adapter or 'a new adapter'}.")
        return True

    def _train(self) -> None:
        try:
            with ExitStack() as stack:
                self._group.from_first(partial(self._watch, stack))
                samples = self._take_steps()
                self._group.from_first(partial(self._finish, samples))
        except BaseException:
            newest = self._folder.checkpoints.newest()
            if newest or self._last_metrics:
                self._make_current(self._saved_weights(newest), self._run)
            raise
        self._make_current(self._saved_weights(self._folder.path), self._run)

    def _watch(self, stack: ExitStack) -> None:
        with writing(self._folder.path):
            stack.enter_context(self._folder.growing())
        self._observers = make_observers(self._config, self._folder.path)
        for observer in self._observers:
            stack.callback(observer.close)

    def _take_steps(self) -> list[Sample]:
        self._stop.training = self._group.rank > 0  # only rank 0 hears that training has started
        try:
            with self._stop.listening():
                samples = self._run_job()
        except Stopped as stopped:
            if self._error_in_on_step is not None:
                raise self._error_in_on_step from None
            if stopped.signal_number == signal.SIGINT:
                raise KeyboardInterrupt(str(stopped)) from None
            raise
        if self._error_in_on_step is not None:
            raise self._error_in_on_step
        return samples

    def _run_job(self) -> list[Sample]:
        """Again from the last checkpoint, with a leaner plan, for as long as a worker runs out of memory."""
        caller = Caller(self._hear, self._stop, self._call_on_step, lambda replies: self._scoring.score(replies))
        while True:
            job = replace(self._job, checkpoint=self._group.from_first(self._resume_point))
            try:
                return execute(train_job, job, self._group, caller)
            except OutOfMemory as error:
                if self._group.size > 1:  # another launcher's workers are not ours to start again
                    raise
                self._job = replace(job, plan=error.leaner_plan)
                summary = self._job.plan.work_summary()
                log.warning(f"A worker ran out of memory. Starting again from the last checkpoint, with {summary}.")

    def _resume_point(self) -> Path | None:
        with writing(self._folder.path):
            return self._folder.resume_point()

    def _hear(self, event: Event) -> None:
        self._step = event.step
        if isinstance(event, Started):
            self._stop.training = True
            caches.prune()  # by now the run has claimed all that it uses
            for observer in self._observers:
                observer.start(event.step, self._record.total_steps)
            return
        self._last_metrics = event
        for observer in self._observers:
            observer.record(event)

    def _call_on_step(self, run_task: RunTask) -> None:
        """What it raises is raised again once the run is saved."""
        if self._on_step is None or self._last_metrics is None or self._error_in_on_step is not None:
            return
        can_stream = not self._job.plan.in_lockstep
        live = InTraining(self._prepared, self._run, self._step, run_task, can_stream)
        self._make_current(live, self._run)
        try:
            self._on_step(self._last_metrics.to_line())
        except EndTraining:
            run_task(end_run)
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and self._stop.number:
                raise  # the second Ctrl-C
            self._error_in_on_step = error
            self._stop.number = signal.SIGTERM

    def _finish(self, samples: list[Sample]) -> None:
        history = read_history(self._folder.path)
        steps = [line for line in history if "loss" in line]
        with writing(self._folder.path):
            if steps and all(line.get("skipped") for line in steps):
                self._folder.checkpoints.clear()  # they hold nothing, and would stand in the way of other settings
                raise RunError(
                    "Every step had a non-finite loss or gradient and was skipped, so nothing was trained. "
                    "Use `dtype: bf16` or `fp32`, and check the model's weights and the data."
                )
            adapter_step = self._folder.best_or_last(self._step) if self._config.load_best_model_at_end else self._step
            until_then = [line for line in history if step_of_line(line) <= adapter_step]
            card = model_card(self._config, latest(until_then), self._job.spec.auto_class_name)
            self._folder.finish(card, samples, self._step, adapter_step)
        self._say_how_it_ended(adapter_step)

    def _say_how_it_ended(self, adapter_step: int) -> None:
        metric = self._config.metric_for_best_model
        if self._step < self._record.total_steps:
            state = read_state(self._folder.checkpoints.path(self._step))
            cause = "`on_step` ended it"
            if is_out_of_patience(state, self._config):
                cause = f"{metric} was no better in {plural(state.evaluations_since_best, 'evaluation')}"
            log.info(f"Training ended at step {self._step:,} of {self._record.total_steps:,}, since {cause}.")
        if adapter_step != self._step:
            log.info(f"The run's adapter is that of step {adapter_step:,}, which had the best {metric}.")

    def _saved_weights(self, folder: Path | None) -> Current:
        try:
            return Stored(self._config, find_adapter(folder)) if folder else Unsaved(self._config)
        except InputError:  # this node does not see rank 0's disk
            return Unsaved(self._config)

    def _push(self, repo_id: str) -> None:
        using.push(self._saved_weights(self._folder.path).ready(), repo_id, private=True)
