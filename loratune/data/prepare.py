"""Training and evaluation sets for a config: from the cache if content and settings are the same, or else built."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from loratune.config import Config
from loratune.data import store
from loratune.data.build import Builder
from loratune.data.cache import cached_folder
from loratune.data.readers.rows import Source
from loratune.data.readers.sources import find_sources
from loratune.data.shapes.columns import known_names
from loratune.data.split import Split
from loratune.data.store import Examples
from loratune.errors import InputError
from loratune.system.caches import code_digest
from loratune.system.terminal import printable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TRAIN = "train"
_EVAL = "eval"


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def _tokenizer_digest(tokenizer: PreTrainedTokenizerBase | None) -> str:
    if tokenizer is None:
        return ""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        rules = tokenizer.get_vocab()
    else:
        backend.no_truncation()  # a call to the tokenizer may have left these on
        backend.no_padding()
        rules = backend.to_str()
    return _digest(rules, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.encode("a"))


class _Request:
    """The sets that some data and a config give."""

    def __init__(
        self,
        config: Config,
        tokenizer: PreTrainedTokenizerBase | None,
        datasets: dict[str, object],  # by the name of the set
        vocab_size: int,
        max_length: int,
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_length = max_length
        known = known_names(config.columns)
        self._sources: dict[str, list[Source]] = {
            name: find_sources(dataset, known, evaluation=name == _EVAL) for name, dataset in datasets.items()
        }
        self._fraction = 0 if _EVAL in datasets else config.eval_fraction
        self._names = [_TRAIN, _EVAL] if self._fraction else list(datasets)
        self._limits = {_TRAIN: config.max_examples, _EVAL: config.max_eval_examples}
        self._content = self._content_digest()

    def examples(self) -> dict[str, Examples]:
        try:
            folder = cached_folder(self._cache_key(), self._write)
        except InputError as error:
            error.args = (printable(error),)  # it may quote the data, and in Python it reaches the terminal as it is
            raise
        sets = {name: Examples(folder / name) for name in self._names}
        for name, examples in sets.items():
            examples.sources = self._sources_of(name)
        return sets

    def _sources_of(self, name: str) -> list[Source]:
        return self._sources[_TRAIN if self._fraction else name]

    def _content_digest(self) -> str:
        """Of all that decides the tokens. Some runs' fingerprints hold it, so its value must stay as it is."""
        is_sampled = self._fraction or any(self._limits.values())
        seed = self._config.seed if is_sampled else None
        return _digest(
            {name: [source.digest for source in sources] for name, sources in self._sources.items()},
            [self._config.columns, self._fraction, seed, self._limits, self._max_length],
            _tokenizer_digest(self._tokenizer),
        )

    def _cache_key(self) -> str:
        """The content, and all that decides the notes and the refusals."""
        config = self._config
        wording = [[(source.name, source.notes) for source in sources] for sources in self._sources.values()]
        settings = [self._vocab_size, config.new_tokens, bool(config.chat_template), config.chat_template_kwargs]
        code = code_digest("data system/encoding.py", "transformers chardet openpyxl")
        return _digest(self._content, wording, settings, config.objective, code)

    def _write(self, folder: Path) -> None:
        try:
            splits = self._build(folder)
        except Exception:
            self._refuse_changed_files()  # the likelier cause of a half-written row, or of a row too many
            raise
        self._refuse_changed_files()

        # Where the template writes the date, the same data must have the same fingerprint tomorrow, to resume.
        is_dated = self._tokenizer is not None and "strftime_now" in str(self._tokenizer.chat_template)
        for name, split in splits.items():
            about = split.about(evaluation=splits.get(_EVAL) if name == _TRAIN else None)
            if is_dated:
                about = replace(about, fingerprint=_digest(self._content, name))
            if about.is_prompts:  # the other columns decide the rewards
                columns = [source.digest for source in self._sources_of(name)]
                about = replace(about, fingerprint=_digest(about.fingerprint, columns))
            store.save(folder / name, split.index, about)

    def _build(self, folder: Path) -> dict[str, Split]:
        splits: list[Split] = []
        with (folder / store.TOKENS).open("wb") as file:
            builder = Builder(self._config, self._tokenizer, self._vocab_size, self._max_length, file)
            for name, sources in self._sources.items():
                limits = list(self._limits.values()) if self._fraction else [self._limits[name]]
                splits += builder.build(sources, limits, self._fraction, evaluation=name == _EVAL)
        return dict(zip(self._names, splits, strict=True))

    def _refuse_changed_files(self) -> None:
        """The cache key is of the content as it was, so what was read since must not be stored under it."""
        for sources in self._sources.values():
            for source in sources:
                if source.has_changed():
                    raise InputError(
                        f"{source.name} changed while it was being read. Run the command again once it is saved."
                    ) from None


def prepare(
    config: Config, tokenizer: PreTrainedTokenizerBase | None, *, vocab_size: int, max_length: int
) -> tuple[Examples, Examples | None]:
    """The config's training set, and its evaluation set if it has one."""
    if config.dataset is None:
        raise InputError("There is no data to train on. Add `dataset:` with a file, a folder or a Hub id.")
    datasets = {_TRAIN: config.dataset}
    if config.eval_dataset is not None:
        datasets[_EVAL] = config.eval_dataset
    sets = _Request(config, tokenizer, datasets, vocab_size, max_length).examples()
    return sets[_TRAIN], sets.get(_EVAL)


def prepare_eval(
    config: Config, tokenizer: PreTrainedTokenizerBase | None, dataset: object, *, vocab_size: int, max_length: int
) -> Examples:
    """`dataset`, or with None the config's own evaluation set."""
    if dataset is not None:
        datasets = {_EVAL: dataset}
    elif config.eval_dataset is not None:
        datasets = {_EVAL: config.eval_dataset}
    elif config.eval_fraction and config.dataset is not None:
        datasets = {_TRAIN: config.dataset}
    else:
        raise InputError("There is no data to evaluate on. Name a data set, or set `eval_dataset` or `eval_fraction`.")
    return _Request(config, tokenizer, datasets, vocab_size, max_length).examples()[_EVAL]
