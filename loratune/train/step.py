"""One optimizer step: examples in, new adapter weights out."""

import gc
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from loratune.errors import LoratuneError, OutOfMemory, RunError
from loratune.model.adapters import named_adapters
from loratune.model.batch import Batch, target_count
from loratune.placement.memory import is_out_of_memory
from loratune.runs.checkpoints import State
from loratune.system.terminal import log
from loratune.train.batches import LossSums, loss_and_metrics, micro_batches, sequences_of
from loratune.train.feed import Feed
from loratune.train.update import Updater

FIRST_FP16_SCALE = 2.0**14
_LARGEST_FP16_SCALE = 2.0**24
_STEPS_BEFORE_DOUBLING = 500


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # before clipping
    metrics: dict[str, float]  # the objective's own
    tokens: int
    target_tokens: int

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


def _loss_scale_for(dtype: str, state: State) -> float:
    """The scale to go on with from `state`, which another machine may have saved under another dtype."""
    if dtype != "fp16":
        return 1.0
    has_run_in_fp16 = state.loss_scale != 1 or state.steps_at_scale > 0
    return state.loss_scale if has_run_in_fp16 else FIRST_FP16_SCALE


def _let_backward_end(devices: list[str]) -> None:
    """Autograd has a thread for each card. When one fails, the others go on with their node, and may add to gradients.

    A backward of one number waits its turn behind them. Only a process that drives several cards needs that.
    """
    cards = [device for device in dict.fromkeys(devices) if device.startswith("cuda")]
    for card in cards if len(cards) > 1 else ():
        (2 * torch.ones((), device=card, requires_grad=True)).backward()


class Stepper:
    """Takes steps. The loss scale that it keeps in `state` is 1 unless the run is in fp16."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._model = feed.model
        self._objective = feed.objective
        self._spec = feed.model.network.spec
        self.updater = Updater(self._spec.config, named_adapters(feed.model.network))

    def take(self, state: State, examples: list[int], learning_rate: float) -> StepResult:
        """Update the adapters on these examples. A result that is not finite leaves them as they were."""
        first_scale = state.loss_scale = _loss_scale_for(self._spec.dtype, state)
        result = self._gradient_in_memory(state, examples)
        while math.isfinite(result.loss) and not result.is_finite and state.loss_scale > 1:
            # fp16 overflowed. The step is taken again, so that none is lost.
            state.loss_scale /= 2
            state.steps_at_scale = 0
            result = self._gradient_in_memory(state, examples)

        if result.is_finite:
            self.updater.apply(learning_rate, result.grad_norm, state.loss_scale)
            self._grow_loss_scale(state)
        elif not math.isfinite(result.grad_norm):
            state.loss_scale = first_scale  # the scale was not to blame
        return result

    def _gradient(self, state: State, examples: list[int]) -> StepResult:
        """Leaves the gradient of the step's loss on the adapters, times the loss scale."""
        step = self._feed.step(examples, state.step)
        batches = micro_batches(self._model, step, dropout_seed=(self._spec.config.seed, state.step))
        normalizer = self._objective.normalizer(step)
        sums = LossSums(self._model, self._objective)

        def scaled_loss(logprobs: Tensor, batch: Batch) -> Tensor:
            return sums.add(logprobs, batch) * (state.loss_scale / normalizer)

        self.updater.zero()
        if batches:
            with self._model.network.adapters_cast():
                self._model.placement.forward_backward(batches, scaled_loss)

        totals = sums.over_all_ranks()
        norm = self.updater.gradient_norm().to(totals.device) / state.loss_scale
        grad_norm, *summed = torch.cat([norm[None], totals]).tolist()  # a supervised step's one wait for the device
        loss, metrics = loss_and_metrics(self._objective, summed, normalizer)
        sequences = [*step.sequences, *step.left_out]
        tokens = sum(len(sequence.input_ids) for sequence in sequences)
        return StepResult(loss, grad_norm, step.metrics | metrics, tokens, sum(map(target_count, sequences)))

    def _gradient_in_memory(self, state: State, examples: list[int]) -> StepResult:
        """The gradient, under leaner and leaner plans for as long as memory runs out."""
        while True:
            try:
                return self._gradient(state, examples)
            except (RuntimeError, MemoryError) as error:
                if isinstance(error, LoratuneError) or not is_out_of_memory(error):
                    raise
            # Outside the except block, whose traceback holds the step's tensors.
            self._make_room(state.step, examples)

    def _make_room(self, step: int, examples: list[int]) -> None:
        data = self._feed.data
        sequences = sequences_of(examples, self._objective)
        network = self._model.network
        lengths = self._feed.lengths(examples)
        longest = int(lengths.argmax())
        recomputable = len(network.layers) if network.shortcuts.recompute else 0
        plan = self._model.plan.leaner(int(lengths[longest]), recomputable)
        if plan is None:
            raise RunError(
                f"Step {step} ran out of memory on a single example: {data.origin(int(sequences[longest, 0]))}, "
                f"of {lengths[longest]:,} tokens. Lower {self._feed.length_keys}, or free memory with `quantization` "
                "or a lower `max_memory`, which moves layers off the device."
            )
        if self._model.group.size > 1:  # the other ranks are waiting inside the step
            raise OutOfMemory(
                f"Step {step} ran out of memory. Run it again with `micro_batch_tokens: {plan.micro_batch_tokens}` "
                "or a lower `max_memory`: it resumes from its last checkpoint.",
                plan,
            )
        log.warning(f"Step {step} ran out of memory, and is taken again with {plan.work_summary()}.")
        _let_backward_end(self._model.plan.devices)
        self._model.follow(plan)
        gc.collect()

    def _grow_loss_scale(self, state: State) -> None:
        if self._spec.dtype != "fp16":
            return
        state.steps_at_scale += 1
        if state.steps_at_scale >= _STEPS_BEFORE_DOUBLING:
            state.loss_scale = min(_LARGEST_FP16_SCALE, state.loss_scale * 2)
            state.steps_at_scale = 0
