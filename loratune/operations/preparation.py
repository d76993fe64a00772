"""From a config to all that is known before a weight is read: the tokenizer, the examples, the spec, the plan."""

import hashlib
import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from loratune.config import Config, make_config, resolve_objective
from loratune.data import Examples, load_tokenizer, new_token_ids, prepare, prepare_eval
from loratune.errors import InputError
from loratune.kernels.choosing.first_use import known_verdicts
from loratune.model.adapters import (
    adopt_adapter_settings,
    adopt_template,
    check_adapter,
    check_saved_tables,
    scale_changes,
)
from loratune.model.network import Network
from loratune.model.spec import DTYPES, ModelSpec
from loratune.model.untrained import warn_of_untrained_tokens
from loratune.objectives import make_objective
from loratune.plan import DataShape, Plan, choose_precision, make_plan
from loratune.runs.adapter import Adapter, find_adapter
from loratune.runs.checkpoints import Checkpoints
from loratune.runs.record import RunRecord, read_record
from loratune.selfcheck.shortcuts import check_architecture
from loratune.system.downloads import find_file
from loratune.system.hardware import Hardware
from loratune.system.internals import ORIGIN_KEY
from loratune.system.terminal import log
from loratune.weights.checkpoint import Weights
from loratune.weights.source import fetch_weights, read_json, read_model_config


def _resumes_on_the_models_template(config: Config) -> bool:
    """Whether `output_dir` holds progress from an adapter whose template was not taken over, as it once was not."""
    folder = Path(config.output_dir)
    if config.overwrite or not Checkpoints(folder).steps():
        return False
    record = read_record(folder)
    return record is not None and bool(record.config.get("adapter")) and record.config.get("chat_template") is None


def _continues_with_frozen_experts(config: Config, adapter: Adapter | None) -> bool:
    """Whether the adapter's run froze them, or with no adapter the run that `output_dir` holds progress of."""
    if adapter:
        return adapter.run is not None and adapter.run.record.froze_experts
    folder = Path(config.output_dir)
    try:
        record = read_record(folder)
    except InputError:  # training says so, and nothing else needs that folder
        return False
    if record is None or not record.froze_experts:
        return False
    return not config.overwrite if record.finished else bool(Checkpoints(folder).steps())


class Preparation:
    """The one place where a config is resolved. `config` is then what the run stores, and what its workers get."""

    def __init__(self, config: Config, adapter: Adapter | None = None, for_training: bool = True) -> None:
        """`adapter` is a trained one to use, with its own tokenizer. By default it is the one to start from."""
        model_config, remote_code = read_model_config(config)
        tokenizer_source = adapter.tokenizer if adapter else None
        if adapter is None and config.adapter:
            adapter = find_adapter(config.adapter)
            if not (for_training and _resumes_on_the_models_template(config)):
                config = adopt_template(config, adapter.tokenizer)
        self.adapter = adapter
        if adapter:
            with_adapter = config.replace(adapter=adapter.location)
            adopted = adopt_adapter_settings(with_adapter, adapter.tokenizer, adapter.may_rescale)
            config = adopted.replace(adapter=config.adapter)
        if "freeze_experts" not in config.model_fields_set and _continues_with_frozen_experts(config, adapter):
            config = config.replace(freeze_experts=True)

        self.tokenizer = load_tokenizer(config, tokenizer_source)
        ids = tuple(new_token_ids(self.tokenizer, config))
        spec = ModelSpec(config, model_config, remote_code, new_token_ids=ids)
        self.config = config.replace(max_length=spec.max_length)
        if config.rewards:  # they settle the objective, with no look at the rows
            self.config = resolve_objective(self.config, rows_are_pairs=False)
        self.unplaced = replace(spec, config=self.config)

    @property
    def adapter_location(self) -> str | None:
        return self.adapter.location if self.adapter else None

    def examples(self) -> tuple[Examples, Examples | None]:
        """The training set, and the evaluation set if there is one. Their rows settle the config's objective."""
        training, evaluation = self._examples(self.config)
        self.config = resolve_objective(self.config, rows_are_pairs=training.sequences_per_example == 2)
        self.unplaced = replace(self.unplaced, config=self.config)
        return training, evaluation

    def first_adapter(self, examples: Examples) -> str | None:
        """To score a trained adapter on `examples`: the one that its run started from, if the objective needs it."""
        config = resolve_objective(self.config, rows_are_pairs=examples.sequences_per_example == 2)
        run = self.adapter.run if self.adapter else None
        name = run.settings().get("adapter") if run else None
        if not (run and name and make_objective(config).needs_reference):
            return None
        problem = f"Rewards are measured against {name}, the adapter that this run started from"
        try:
            first = find_adapter(name)
        except InputError:
            raise InputError(f"{problem}, and it is no longer there. Put it back.") from None
        if run.record.contents.get("adapter", first.digest) != first.digest:
            raise InputError(f"{problem}, and its files have changed since. Put them back as they were.")
        if scale_changes(config, first.location):
            raise InputError(
                f"{problem}, and another scale would change that too. Leave `lora_alpha` and `use_rslora` as they were."
            )
        return first.location

    def _longest_row(self, config: Config) -> int:
        spec = replace(self.unplaced, config=config)
        return spec.longest_prompt if config.rewards else spec.max_length

    def _examples(self, config: Config) -> tuple[Examples, Examples | None]:
        vocab_size = self.unplaced.vocab_size
        return prepare(config, self.tokenizer, vocab_size=vocab_size, max_length=self._longest_row(config))

    def evaluation_examples(self, dataset: Any, limit: int | None) -> Examples:
        """At most `limit` examples of `dataset`, or with None of the config's own evaluation set."""
        config = self.config.replace(max_eval_examples=limit)
        vocab_size = self.unplaced.vocab_size
        return prepare_eval(
            config, self.tokenizer, dataset, vocab_size=vocab_size, max_length=self._longest_row(config)
        )

    def check_held_out(self, record: RunRecord) -> None:
        """Refuse if `eval_fraction` would now hold out other rows than it did in that run."""
        then = make_config(record.config)
        sizes = {key: getattr(then, key) for key in ("max_examples", "max_eval_examples", "max_length")}
        training, held_out = self._examples(self.config.replace(**sizes))
        same_rows = (
            held_out is not None
            and held_out.fingerprint == record.contents.get("evaluation data")
            and training.fingerprint == record.contents.get("data")
        )
        # Plain text is split by windows of max_length, not by rows.
        same_windows = not training.is_plain_text or then.max_length == self.config.max_length
        if not same_rows and record.place is None:
            raise InputError(
                "The rows that the run held out cannot be confirmed. Either its data has changed, or this version of "
                "loratune tokenizes it differently from the one that trained it. Name a data set to evaluate on."
            )
        if not (same_rows and same_windows):
            raise InputError(
                "The training data, or a key that splits it, has changed since the run, so rows that were trained on "
                "would be scored as held out. Put it back as it was, or name a data set to evaluate on."
            )

    @cached_property
    def _network(self) -> Network:
        """With no weights. Building it is also what refuses a wrong target module or adapter."""
        network = Network(self.unplaced)
        if self.adapter:
            check_adapter(network, self.adapter.location)
        return network

    def plan(self, hardware: Hardware, data: DataShape | None, **changes: object) -> tuple[ModelSpec, Plan]:
        """The spec with its precision and shortcuts settled, and its placement. `changes` are to placement keys."""
        config = self.config.replace(**changes)
        dtype, storage_dtype = choose_precision(config, self.unplaced.model_config, hardware)
        _ = self._network  # its refusals come before the slower self-check
        spec = replace(self.unplaced, config=config, dtype=dtype, storage_dtype=storage_dtype)
        shortcuts, notes = check_architecture(spec)
        spec = replace(spec, shortcuts=shortcuts)
        longest_row = self._longest_row(config)
        shape = data or DataShape.of_full_rows(config, longest_row)
        if shape.rollouts and shortcuts.one_at_a_time:
            shape = shape.apart()
        elif data and data.sequences_per_example > 1 and shortcuts.one_at_a_time:
            raise InputError(
                f"{config.model} runs one sequence at a time, and a pair's two must run together. Write each reply "
                "as a row with a `label`, and train with `objective: kto`."
            )
        plan = make_plan(spec, shape, hardware)
        if data is None:
            noun = "prompt" if shape.rollouts else "example"
            notes = [*notes, f"With no data set, every {noun} is taken to have {longest_row:,} tokens."]
        if shape.rollouts:
            notes = [*notes, f"Memory and time are for replies that all reach {config.max_new_tokens:,} tokens."]
        kernels = known_verdicts(torch.device(plan.devices[0]), DTYPES[dtype], spec.quantization)
        return spec, replace(plan, notes=notes + plan.notes, kernels=kernels)

    @cached_property
    def weights(self) -> Weights:
        """Downloads the checkpoint if need be, and checks its headers."""
        weights = Weights(fetch_weights(self.config), self._network.layout)
        weights.check(self._network.weight_names)
        if self.adapter:
            check_saved_tables(weights, self.adapter.location)
        return weights

    def warn_of_untrained_tokens(self, examples: Examples) -> None:
        """Name any token that these examples train on, and that the model's own rows would keep it from learning."""
        warn_of_untrained_tokens(self._network, self.weights, self.tokenizer, examples.trained_token_ids)

    def base_files(self) -> list[Path]:
        """The checkpoint's files, with a warning if the adapter was trained on another model."""
        run = self.adapter.run if self.adapter else None
        trained_on = run.record.contents.get("model") if run else None
        if trained_on and trained_on != self.model_digest():
            log.warning(f"{self.config.model} is not the model that this adapter was trained on. Check `model`.")
        return self.weights.paths

    def model_digest(self) -> str:
        """The same for the same model, wherever it is kept."""
        path = find_file(self.config.model, "config.json", self.config.revision)
        stored = read_json(path) if path else {}
        values = {key: value for key, value in stored.items() if key not in (ORIGIN_KEY, "transformers_version")}
        return hashlib.sha256(json.dumps([values, self.weights.digest()], sort_keys=True).encode()).hexdigest()[:16]
