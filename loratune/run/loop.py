"""The one training loop."""

import gc
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from loratune.data.steps import Steps
from loratune.errors import OutOfMemory, RunError, Stopped
from loratune.model.adapters import WEIGHTS_FILE, named_adapters
from loratune.placement import Group
from loratune.run.checkpoints import OPTIMIZER_FILE, State, read_state
from loratune.run.evaluation import mean_loss
from loratune.run.folder import RunFolder, writing
from loratune.run.job import Caller, Job, Loaded, loaded
from loratune.run.memory import is_out_of_memory, peak_bytes
from loratune.run.samples import write_samples
from loratune.run.update import Updater, learning_rate
from loratune.terminal import log

SECONDS_BETWEEN_SAVES = 600
_MOST_SKIPS_IN_A_ROW = 3
_FIRST_FP16_SCALE, _STEPS_BEFORE_DOUBLING = 2.0**14, 500
_PROFILED_STEPS = 3


class Loop:
    def __init__(self, job: Job, model: Loaded, caller: Caller) -> None:
        assert job.examples is not None
        self.job, self.model, self.caller, self.group = job, model, caller, model.group
        self.config, self.examples = job.blueprint.config, job.examples
        self.folder, self.steps = RunFolder(Path(self.config.output_dir)), Steps(self.config, len(job.examples))
        self.updater = Updater(self.config, named_adapters(model.network))
        self.state = State(loss_scale=_FIRST_FP16_SCALE if job.blueprint.dtype == "fp16" else 1.0)
        self._skipped: list[int] = []  # the steps just before, whose gradient was not finite
        if job.checkpoint:
            self._restore(job.checkpoint)
        self._step_ended = self._saved = time.perf_counter()

    def run(self) -> None:
        config, state, total = self.config, self.state, self.steps.total
        with self._profiled() as profiler_step:
            while state.step < total:
                state.step += 1
                line = self._step(state.step)
                profiler_step()
                overdue = not config.save_steps and time.perf_counter() - self._saved > SECONDS_BETWEEN_SAVES
                stop, late, peak = self.group.largest(self.caller.wants_stop(), overdue, peak_bytes(self.model.plan))
                self._record(line | {"peak_memory_bytes": peak})
                last = state.step == total
                best = self._evaluate() if last or _is_due(state.step, config.eval_steps) else False
                stop = stop or (self.caller.wants_stop() if self.group.size == 1 else 0)
                if last or stop or best or late or _is_due(state.step, config.save_steps):
                    self.group.from_first(self._save)
                    self._saved = time.perf_counter()
                if stop:
                    name = signal.Signals(stop).name
                    raise Stopped(f"Stopped by {name}, and saved at step {state.step}. Run it again to go on.", stop)

    def _step(self, step: int) -> dict[str, Any]:
        indices, rate = self.steps.examples(step), learning_rate(self.config, step, self.steps.total)
        targets = int(self.examples.target_counts[indices].sum())
        loss, norm = self._gradient(step, indices, targets)
        line: dict[str, Any] = {"step": step, "loss": loss, "grad_norm": norm, "learning_rate": rate}
        if math.isfinite(loss) and math.isfinite(norm):
            self.updater.apply(rate, norm, self.state.loss_scale)
            self._skipped.clear()
            self._grow_loss_scale()
        else:
            line |= {"loss": None, "grad_norm": None, "skipped": True}
            self._skip(step)
        began, self._step_ended = self._step_ended, time.perf_counter()
        tokens = int(self.examples.lengths[indices].sum())
        return line | {"tokens": tokens, "target_tokens": targets, "seconds": self._step_ended - began}

    def _gradient(self, step: int, indices: list[int], targets: int) -> tuple[float, float]:
        """Leaves the gradient of the mean loss on the adapters, times the loss scale. Returns the loss and the norm."""
        state, first_scale = self.state, self.state.loss_scale
        while True:
            self.updater.zero()
            batches = self.model.batches(self.examples, indices, state.loss_scale / targets, (self.config.seed, step))
            try:
                scaled = self.model.placement.forward_backward(batches)
                # The step's one wait for the device.
                both = torch.stack([scaled, self.updater.gradient_norm().to(scaled.device)]).tolist()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                both = None
            if both is None:  # outside the except block, whose traceback holds the step's tensors
                self._make_room(step, indices)
            elif math.isfinite(both[0]) and not math.isfinite(both[1]) and state.loss_scale > 1:
                state.loss_scale, state.steps_at_scale = state.loss_scale / 2, 0  # fp16 overflowed: no step is lost
            else:
                loss, norm = (value / state.loss_scale for value in both)
                state.loss_scale = state.loss_scale if math.isfinite(norm) else first_scale
                return loss, norm

    def _grow_loss_scale(self) -> None:
        if self.job.blueprint.dtype == "fp16":
            self.state.steps_at_scale += 1
            if self.state.steps_at_scale >= _STEPS_BEFORE_DOUBLING:
                self.state.loss_scale, self.state.steps_at_scale = min(2.0**24, self.state.loss_scale * 2), 0

    def _make_room(self, step: int, indices: list[int]) -> None:
        network, lengths = self.model.network, self.examples.lengths
        longest = max(indices, key=lambda index: lengths[index])
        plan = self.model.plan.leaner(int(lengths[longest]), len(network.layers) if network.shortcuts.recompute else 0)
        if plan is None:
            raise RunError(
                f"Step {step} ran out of memory on a single example: {self.examples.origin(longest)}, of "
                f"{lengths[longest]:,} tokens. Lower `max_length`, or free memory with `quantization` or a lower "
                "`max_memory`, which moves layers off the device."
            )
        if self.group.size > 1:  # the other ranks are waiting inside the step
            raise OutOfMemory(
                f"Step {step} ran out of memory. Run it again with `micro_batch_tokens: {plan.micro_batch_tokens}` "
                "or a lower `max_memory`: it resumes from its last checkpoint.",
                plan,
            )
        log.warning(f"Step {step} ran out of memory, and is taken again with {plan.work_summary()}.")
        self.model.follow(plan)
        gc.collect()

    def _skip(self, step: int) -> None:
        self._skipped.append(step)
        log.warning(f"Step {step} had a non-finite loss or gradient, and was skipped.")
        if len(self._skipped) >= _MOST_SKIPS_IN_A_ROW:
            rows = ["; ".join(map(self.examples.origin, self.steps.examples(own)[:16])) for own in self._skipped]
            raise RunError(
                f"{len(rows)} steps in a row had a non-finite loss or gradient. Lower `learning_rate`, use "
                "`dtype: bf16` or `fp32`, or look at their rows:\n  " + "\n  ".join(rows)
            )

    def _evaluate(self) -> bool:
        """Whether this is the best evaluation so far."""
        if self.job.evaluation is None:
            return False
        loss, state = mean_loss(self.model, self.job.evaluation), self.state
        self._record({"step": state.step, "eval_loss": loss if math.isfinite(loss) else None})
        if loss < (math.inf if state.best_eval_loss is None else state.best_eval_loss):
            state.best_step, state.best_eval_loss = state.step, loss
        return state.best_step == state.step

    def _record(self, line: dict[str, Any]) -> None:
        if self.group.rank == 0:
            with writing(self.folder.path):
                self.folder.metrics.append(line)
            self.caller.record(line)

    def _save(self) -> None:
        with writing(self.folder.path):
            self.folder.metrics.sync()
            self.folder.checkpoints.save(
                self.model.network, self.updater.state(), self.state, self.config.save_total_limit
            )

    @torch.no_grad()
    def _restore(self, checkpoint: Path) -> None:
        # Rank 0 reads for all, since other nodes may not see its disk.
        self.state, adapters, optimizer = self.group.from_first(
            lambda: (
                read_state(checkpoint),
                load_file(checkpoint / WEIGHTS_FILE),
                load_file(checkpoint / OPTIMIZER_FILE),
            )
        )
        for name, parameter in named_adapters(self.model.network).items():
            parameter.copy_(adapters[name])
        self.updater.restore(optimizer)

    @contextmanager
    def _profiled(self) -> Iterator[Callable[[], None]]:
        if not self.config.profile or self.group.rank:
            yield lambda: None
            return
        warmup = int(self.steps.total - self.state.step > 1)
        with torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=warmup, active=_PROFILED_STEPS, repeat=1),
            on_trace_ready=lambda done: done.export_chrome_trace(str(self.folder.path / "trace.json")),
        ) as profiler:
            yield profiler.step


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


def train_job(job: Job, group: Group, caller: Caller) -> None:
    with loaded(job, group) as model, torch.enable_grad():
        loop = Loop(job, model, caller)
        if group.rank == 0:
            caller.record({"started": loop.state.step})
        loop.run()
        del loop
        if job.samples:
            write_samples(job, model)
