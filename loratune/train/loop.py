"""The one training loop."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from loratune.config.schema import Interval
from loratune.data.steps import Steps
from loratune.errors import RunError, ScoringError, Stopped
from loratune.model.adapters import WEIGHTS_FILE, named_adapters, with_current_names
from loratune.objectives import make_objective
from loratune.objectives.rewards.scores import Replies, Scores
from loratune.placement import Group
from loratune.placement.memory import peak_bytes
from loratune.placement.placed import PlacedModel
from loratune.runs.checkpoints import OPTIMIZER_FILE, State, read_state
from loratune.runs.folder import TRACE_FILE, RunFolder, writing
from loratune.runs.history import METRICS_FILE, Sample
from loratune.runs.metrics import EvaluationMetrics, Metrics, Started, StepMetrics
from loratune.system.files import sync
from loratune.system.internals import empty_pinned_cache
from loratune.system.terminal import log
from loratune.train.batches import sequences_of
from loratune.train.evaluation import evaluate_in_training
from loratune.train.job import Caller, Job, loaded
from loratune.train.lending import lend
from loratune.train.rollouts import make_feed
from loratune.train.samples import sample_replies
from loratune.train.selection import is_out_of_patience, note_evaluation
from loratune.train.step import FIRST_FP16_SCALE, Stepper
from loratune.train.update import learning_rate

SECONDS_BETWEEN_SAVES = 600
_MOST_SKIPS_IN_A_ROW = 3
_PROFILED_STEPS = 3


class Loop:
    """Every rank runs one. Rank 0 alone writes to the run's folder and speaks to the caller."""

    def __init__(self, job: Job, model: PlacedModel, caller: Caller) -> None:
        assert job.examples is not None
        self.job = job
        self.model = model
        self.caller = caller
        self.group = model.group
        self.config = job.spec.config
        self.examples = job.examples
        self.folder = RunFolder(Path(self.config.output_dir))
        self.objective = make_objective(self.config)
        self.feeds = {"training": make_feed(model, self.objective, job.examples, self._score)}
        if job.evaluation is not None:
            self.feeds["evaluation"] = make_feed(model, self.objective, job.evaluation, self._score)
        self.steps = Steps(self.config, self.feeds["training"].count)
        self.stepper = Stepper(self.feeds["training"])
        self.updater = self.stepper.updater
        self.state = State(loss_scale=FIRST_FP16_SCALE if job.spec.dtype == "fp16" else 1.0)
        self._skipped: list[int] = []  # the steps just before, whose gradient was not finite
        if job.checkpoint:
            self._restore(job.checkpoint)
        self._step_ended = self._saved = time.perf_counter()

    def run(self) -> None:
        """Take the steps that are left. Raises Stopped, after saving, if a signal asks for that."""
        state = self.state
        if state.owes_evaluation:
            self._evaluate()
            self.group.from_first(self._save_state_again)
        with self._profiled() as profiler_step:
            while not self._has_ended():
                state.step += 1
                metrics = self._step(state.step)
                profiler_step()

                # Ranks must agree on all three.
                stop, overdue, peak = self.group.largest(
                    self.caller.wants_stop(), self._save_is_overdue(), peak_bytes(self.model.plan)
                )
                self._record(replace(metrics, peak_memory_bytes=peak))
                if self.job.lends_model:
                    self._lend()
                if self._has_ended() or self._is_due(self.config.eval_steps):
                    self._evaluate()
                if self.job.lends_model or self.group.size == 1:  # `on_step` may have asked just now
                    (stop,) = self.group.largest(self.caller.wants_stop())

                is_best = state.best_step == state.step
                if self._has_ended() or stop or is_best or overdue or self._is_due(self.config.save_steps):
                    self.group.from_first(self._save)
                    self._saved = time.perf_counter()
                if stop:
                    name = signal.Signals(stop).name
                    raise Stopped(f"Stopped by {name}, and saved at step {state.step}. Run it again to go on.", stop)

    def _has_ended(self) -> bool:
        return self.state.step >= self.steps.total or self.state.ended_short_of == self.steps.total

    def _end_here(self) -> None:
        self.state.ended_short_of = self.steps.total

    def _is_due(self, interval: Interval | None) -> bool:
        steps = self.steps.per_epoch if interval == "epoch" else interval
        return steps is not None and self.state.step % steps == 0

    def _lend(self) -> None:
        if lend(self.model, self.caller):
            self._end_here()

    def _score(self, replies: Replies) -> Scores:
        return self.group.from_first(lambda: self.caller.score(replies))

    def _save_before_this_step(self) -> None:
        """It failed before it changed a weight, so all the steps before it can be kept."""
        self.state.step -= 1
        self._save_if_new()

    def _save_if_new(self) -> None:
        if self.state.step and self.state.step not in self.folder.checkpoints.steps():
            self._save()

    def _save_state_again(self) -> None:
        with writing(self.folder.path):
            sync(self.folder.path / METRICS_FILE)
            self.folder.checkpoints.amend(self.state)

    def _step(self, step: int) -> StepMetrics:
        rate = learning_rate(self.config, step, self.steps.total)
        try:
            result = self.stepper.take(self.state, self.steps.examples(step), rate)
        except ScoringError:
            self.group.from_first(self._save_before_this_step)
            raise
        began = self._step_ended
        self._step_ended = time.perf_counter()
        metrics = StepMetrics(
            step=step,
            loss=result.loss,
            grad_norm=result.grad_norm,
            learning_rate=rate,
            tokens=result.tokens,
            target_tokens=result.target_tokens,
            seconds=self._step_ended - began,
            of_objective=result.metrics,
        )
        if not result.is_finite:
            self._skip(step)
            return replace(metrics, loss=None, grad_norm=None, of_objective={})
        self._skipped.clear()
        return metrics

    def _skip(self, step: int) -> None:
        self._skipped.append(step)
        log.warning(f"Step {step} had a non-finite loss or gradient, and was skipped.")
        if len(self._skipped) >= _MOST_SKIPS_IN_A_ROW:
            rows = "".join(f"\n  {self._origins(skipped)}" for skipped in self._skipped)
            raise RunError(
                f"{len(self._skipped)} steps in a row had a non-finite loss or gradient. Lower `learning_rate`, use "
                f"`dtype: bf16` or `fp32`, or look at their rows:{rows}"
            )

    def _origins(self, step: int) -> str:
        first_sequences = sequences_of(self.steps.examples(step)[:16], self.objective)[:, 0]
        return "; ".join(self.examples.origin(index) for index in first_sequences.tolist())

    def _evaluate(self) -> None:
        self.state.owes_evaluation = False
        if self.job.evaluation is None:
            return
        try:
            result = evaluate_in_training(self.feeds["evaluation"], self._score, self.state.step)
        except ScoringError:
            self.state.owes_evaluation = True
            self.group.from_first(self._save_if_new)
            raise
        loss = result.loss if math.isfinite(result.loss) else None
        metrics = EvaluationMetrics(self.state.step, loss, result.metrics)
        self._record(metrics)
        note_evaluation(self.state, self.config, metrics)
        if is_out_of_patience(self.state, self.config):
            self._end_here()
        if self.job.lends_after_evaluations:
            self._lend()

    def _record(self, metrics: Metrics) -> None:
        if self.group.rank == 0:
            with writing(self.folder.path):
                self.folder.append_metrics(metrics)
            self.caller.record(metrics)

    def _save_is_overdue(self) -> bool:
        return not self.config.save_steps and time.perf_counter() - self._saved > SECONDS_BETWEEN_SAVES

    def _references(self) -> dict[str, Tensor]:
        """The reference's log-probabilities so far, which a checkpoint keeps beside the optimizer's state."""
        feeds = self.feeds if self.objective.needs_reference else {}
        return {f"reference/{name}": torch.from_numpy(feed.reference) for name, feed in feeds.items()}

    def _save(self) -> None:
        checkpoints = self.folder.checkpoints
        with writing(self.folder.path):
            sync(self.folder.path / METRICS_FILE)
            checkpoints.save(self.model.network, self.updater.state() | self._references(), self.state)
            checkpoints.prune(self.config.save_total_limit, {self.state.best_step, *self.folder.record().steps_to_keep})
        if self.model.network.device.type == "cuda":
            empty_pinned_cache()  # the host's copy of the checkpoint is not in the plan

    @torch.no_grad()
    def _set_adapters(self, stored: dict[str, Tensor]) -> None:
        network = self.model.network
        values = with_current_names(network.layout, stored)
        for name, parameter in named_adapters(network).items():
            parameter.copy_(values[name])

    def load_best(self) -> None:
        """Give the model the best evaluation's adapter, if that is still there."""
        checkpoints = self.folder.checkpoints
        step = self.state.best_step
        if step is not None and self.group.from_first(lambda: checkpoints.has_adapter(step)):
            self._set_adapters(self.group.from_first(lambda: load_file(checkpoints.path(step) / WEIGHTS_FILE)))

    @torch.no_grad()
    def _restore(self, checkpoint: Path) -> None:
        def read() -> tuple[State, dict[str, Tensor], dict[str, Tensor]]:
            return read_state(checkpoint), load_file(checkpoint / WEIGHTS_FILE), load_file(checkpoint / OPTIMIZER_FILE)

        # Rank 0 reads for all, since other nodes may not see its disk.
        self.state, adapters, optimizer = self.group.from_first(read)
        self._set_adapters(adapters)
        for name, known in self._references().items():
            known.copy_(optimizer.pop(name))
        self.updater.restore(with_current_names(self.model.network.layout, optimizer))

    @contextmanager
    def _profiled(self) -> Iterator[Callable[[], None]]:
        if not self.config.profile or self.group.rank:
            yield lambda: None
            return
        warmup = int(self.steps.total - self.state.step > 1)
        with torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=warmup, active=_PROFILED_STEPS, repeat=1),
            on_trace_ready=lambda done: done.export_chrome_trace(str(self.folder.path / TRACE_FILE)),
        ) as profiler:
            yield profiler.step


def train_job(job: Job, group: Group, caller: Caller) -> list[Sample]:
    """Train to the last step. Returns the sample replies for the report."""
    with loaded(job, group) as model, torch.enable_grad():
        loop = Loop(job, model, caller)
        if group.rank == 0:
            caller.record(Started(loop.state.step))
        began = time.perf_counter()
        loop.run()
        if job.samples and loop.config.load_best_model_at_end:  # the samples are the result's
            loop.load_best()
        del loop  # and with it the optimizer's memory
        return sample_replies(job, model, training_seconds=time.perf_counter() - began)
