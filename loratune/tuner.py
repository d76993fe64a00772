"""FineTuner: the public interface. Wiring only."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from loratune.config import Config, make_config, read_yaml
from loratune.generate.prompts import Prompt, Prompts
from loratune.generate.replies import OnText
from loratune.generate.sampling import Sampling
from loratune.launch.this_process import own_hardware
from loratune.operations import evaluating, using
from loratune.operations.current import Current, Stored
from loratune.operations.preparation import Preparation
from loratune.operations.training import OnStep, Training
from loratune.plan import DataShape, Plan
from loratune.report.result import Result
from loratune.runs.adapter import Adapter, StoredRun
from loratune.runs.opening import open_adapter
from loratune.system.hardware import imagine

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedTokenizerBase

Location = str | os.PathLike[str]


class FineTuner:
    """Trains a LoRA adapter for `model`, a Hub id or a folder. Keyword arguments are config keys.

    It has one set of current weights, which `evaluate`, `generate`, `merge` and the rest use. They are the base
    model's with the config's `adapter`, then those that `load` opened or that `train` last reached.
    """

    def __init__(self, model: Location | None = None, **config: Any) -> None:
        self._given = {"model": model, **config}
        self.config: Config = make_config(self._given)
        self._current: Current = Stored(self.config)
        self._run: StoredRun | None = None  # whose config this is
        self._opened: Adapter | None = None  # by `load`, if training starts from it
        self._limit_on_new_data = self.config.max_eval_examples

    @classmethod
    def from_yaml(cls, path: Location, **overrides: Any) -> Self:
        """From a config file. Keyword arguments override its keys."""
        return cls(**{**read_yaml(path), **overrides})

    @classmethod
    def load(cls, run_dir: Location, **overrides: Any) -> Self:
        """A finished run, a checkpoint, or a PEFT adapter's folder or Hub id: to use, or to train on.

        It is placed afresh, for this machine. Keyword arguments override the run's config keys.
        """
        opened = open_adapter(run_dir, overrides)
        tuner = cls(**opened.settings)
        tuner._current = Stored(tuner.config, opened.adapter)
        tuner._run = opened.run
        if tuner.config.adapter == opened.adapter.location:
            tuner._opened = opened.adapter
        if "max_eval_examples" not in overrides:  # the run's was meant for its own evaluation set
            tuner._limit_on_new_data = None
        return tuner

    @property
    def continues_text(self) -> bool:
        """Whether the current weights were trained on plain text, so that `generate` continues a string."""
        return using.continues_text(self._current.ready(keep_loaded=True))

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        """The current weights' tokenizer, with their chat template and new tokens. None if the model has none."""
        return self._current.ready(keep_loaded=True).prepared.tokenizer

    def plan(self, gpus: str | None = None, ram: str | None = None) -> Plan:
        """The placement, its memory, and why the others lost: here, or on a machine such as gpus="4x40GB"."""
        hardware = imagine(gpus, ram) if gpus or ram else own_hardware(self.config)
        prepared = Preparation(self.config)
        data = None if self.config.dataset is None else DataShape.of(prepared.config, *prepared.examples())
        return prepared.plan(hardware, data)[1]

    def train(
        self,
        dataset: Any = None,
        eval_dataset: Any = None,
        on_step: OnStep | None = None,
        *,
        with_evaluations: bool = False,
    ) -> Result:
        """Train, or resume, in `output_dir`.

        `on_step` gets each step's metrics, and `with_evaluations` each evaluation's too. It may evaluate or generate,
        and may raise `loratune.EndTraining` to finish the run at that step.
        """
        data = {"dataset": dataset, "eval_dataset": eval_dataset}
        config = make_config(self._given | {key: value for key, value in data.items() if value is not None})
        if self._opened:
            self._opened.verified()
        self._current.unload()
        return Training(config, on_step, self._make_current, with_evaluations).to_the_end()

    def _make_current(self, current: Current, run: StoredRun) -> None:
        self._current = current
        self._run = run
        self.config = current.config
        vars(self).pop("tokenizer", None)  # the cached one was the earlier weights'

    def evaluate(
        self, dataset: Any = None, generate: bool = False, compare: bool = False, max_new_tokens: int | None = None
    ) -> dict[str, float]:
        """eval_loss and perplexity; with `generate` exact_match; with `compare` the base model's too, as base_*.

        With `rewards` it gives the mean reward of sampled replies, and with `metrics` their means on greedy replies.
        `max_new_tokens` limits a reply: by default the config's, else 256 or twice the longest reply in the data.
        """
        weights = self._current.ready()
        examples = evaluating.evaluation_set(weights, dataset, self._limit_on_new_data, self._run)
        return evaluating.evaluate(weights, examples, generate, compare, max_new_tokens)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        on_text: OnText | None = None,
        *,
        tools: list[Any] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """The reply to a string or a chat, or a list of replies to a list of either.

        Options: max_new_tokens, temperature (0 is greedy), top_p, top_k, repetition_penalty, seed, stop and n.
        A reply ends before the first of the `stop` strings. With `n`, each prompt gets a list of that many replies.
        `on_text` gets a single reply piece by piece. `tools` are JSON schemas or Python functions.
        """
        sampling = Sampling.of(options)
        listed = Prompts.of(prompts, tools, chat_template_kwargs)
        replies = using.replies(self._current.ready(keep_loaded=True), listed, sampling, on_text)
        return replies[0] if listed.is_single else replies

    def merge(self, out_dir: Location) -> Path:
        """Write the base model with the adapter added in, as a plain transformers model."""
        return using.merge_into(self._current.ready(), Path(out_dir).expanduser())

    def export(self, out_dir: Location, base: Location | None = None) -> Path:
        """Write the adapter for llama.cpp and Ollama, and print the commands that serve it. Reads no base weights.

        `base` is the base model's GGUF file, or its name in Ollama. By default it is base.gguf in `out_dir`.
        """
        return using.export(self._current.ready(), Path(out_dir).expanduser(), base)

    def to_peft(self, is_trainable: bool = False, **options: Any) -> "PeftModel":
        """The current weights as a plain PEFT model, loaded anew.

        `options`, such as `dtype` and `device_map`, go to the base model's `from_pretrained`.
        """
        return using.to_peft(self._current.ready(), is_trainable, options)

    def push_to_hub(self, repo_id: str, private: bool = True) -> str:
        """Upload the adapter, its tokenizer and its model card. Returns the repository's URL."""
        return using.push(self._current.ready(), repo_id, private)
