"""A run's folder, from its first file to its result. An old result stays until its replacement is whole."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from loratune.config import Config, read_yaml, to_yaml
from loratune.errors import InputError, RunError
from loratune.model.adapters import CONFIG_FILE, WEIGHTS_FILE
from loratune.plan import Plan
from loratune.runs.checkpoints import Checkpoints, read_state
from loratune.runs.history import GROUPS_FILE, METRICS_FILE, SAMPLES_FILE, Sample, latest, read_history, step_of_line
from loratune.runs.locations import input_paths
from loratune.runs.metrics import Metrics
from loratune.runs.record import RECORD_FILE, Best, Extension, RunRecord, read_record, write_record
from loratune.runs.written import PRIVATE_FOLDER, WrittenFiles
from loratune.system.files import PARTIAL, remove
from loratune.system.terminal import log

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SETTINGS_FILE = "loratune.yaml"
PREDICTIONS_FILE = "predictions.jsonl"
TRACE_FILE = "trace.json"
_RESULT_FILES = (WEIGHTS_FILE, CONFIG_FILE, "README.md")  # with the tokenizer's
_PROGRESS_FILES = (SETTINGS_FILE, "plan.json", METRICS_FILE, "report.html", SAMPLES_FILE, GROUPS_FILE)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns a full disk into one message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Cannot write to {folder}: {getattr(error, 'strerror', None) or error}. The last checkpoint is whole. "
            "Free some disk space and run it again to go on from there."
        ) from None


def _tracker_folders(record: RunRecord) -> list[str]:
    return [f"trackers/{tracker}" for tracker in record.config.get("report_to", [])]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path)
        self.written = WrittenFiles(path)
        # While an old result stands, the new run's tokenizer and the old run's history wait here.
        self.waiting_tokenizer = path / PRIVATE_FOLDER / "tokenizer"
        self._replaced = path / PRIVATE_FOLDER / "replaced"

    def record(self) -> RunRecord:
        record = read_record(self.path)
        if record is None:
            raise RunError(f"{self.path / RECORD_FILE} was removed during the run. The checkpoints are whole.")
        return record

    def has_result(self) -> bool:
        return (self.path / WEIGHTS_FILE).exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel frees the lock when its holder dies, however it dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock")
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Wait for it, or change `output_dir`.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Change `output_dir`.") from None
        try:
            yield
        finally:
            lock.release()

    def start_afresh(self, wanted: RunRecord, config: Config, tokenizer: "PreTrainedTokenizerBase | None") -> None:
        """Make this the folder of a run that has taken no step."""
        stored = read_record(self.path)
        draft = self.path / PRIVATE_FOLDER / "tokenizer-draft"
        try:
            # First what can fail, so that a refusal or a full disk leaves the folder as it was.
            names = self._save_tokenizer(tokenizer, draft)
            if stored is None:
                self._refuse_foreign_files(names)
            else:
                self._refuse_to_replace_inputs(config)
                self.written.disown(input_paths(config))
            replaces = None if stored is None else self._retire(stored)
            remove(self.waiting_tokenizer)
            draft.rename(self.waiting_tokenizer)
        finally:
            remove(draft)
        installing = replaces is not None and stored is not None and stored.installing
        write_record(self.path, wanted.replace(files=names, replaces=replaces, installing=installing))
        if replaces is None:
            self._install_tokenizer(instead_of=stored)
        else:
            log.info(f"The adapter in {self.path} stays until the run that replaces it has finished.")

    def _save_tokenizer(self, tokenizer: "PreTrainedTokenizerBase | None", folder: Path) -> list[str]:
        remove(folder)
        folder.mkdir(parents=True)
        if tokenizer is not None:
            try:
                tokenizer.save_pretrained(folder)
            except Exception as error:  # the tokenizers library reports a full disk as a bare Exception
                cause = getattr(error, "strerror", None) or error
                raise RunError(
                    f"Cannot save the tokenizer in {self.path}: {cause}. Free some disk space, and run it again."
                ) from None
        return sorted(os.listdir(folder))

    def _refuse_foreign_files(self, tokenizer_files: list[str]) -> None:
        paths = [self.path / name for name in (*_RESULT_FILES, *_PROGRESS_FILES, *tokenizer_files, RECORD_FILE)]
        paths += map(self.checkpoints.path, self.checkpoints.steps())
        foreign = [path.name for path in paths if path.exists()]
        if foreign:
            raise InputError(
                f"{self.path} holds {', '.join(foreign)}, which loratune did not write and would replace. "
                "Change `output_dir`, or move those files."
            )

    def _refuse_to_replace_inputs(self, config: Config) -> None:
        if config.adapter and Path(config.adapter).resolve() == self.path.resolve():
            raise InputError(f"Starting again would delete the adapter {config.adapter}. Change `output_dir`.")
        checkpoints = [self.checkpoints.path(step).resolve() for step in self.checkpoints.steps()]
        checkpoints += [path.resolve() for path in self.checkpoints.folder.glob("taken-back-*")]
        for path in input_paths(config):
            if any(map(path.is_relative_to, checkpoints)):
                raise InputError(f"Starting again would delete {path}, which the run reads. Change `output_dir`.")

    def _retire(self, stored: RunRecord) -> RunRecord | None:
        """Clear the stored run's progress away. Returns the record of the result that stays, if there is one."""
        standing = None
        into = None
        if self.has_result() and stored.replaces:
            standing = stored.replaces
        elif self.has_result():
            standing = stored
            into = self._replaced
            with suppress(InputError):  # its settings are loratune.yaml's, which the user may have mended
                standing = stored.replace(config=stored.config | read_yaml(self.path / SETTINGS_FILE))

        self.checkpoints.clear(into and into / "checkpoints")
        for name in (*_PROGRESS_FILES, *_tracker_folders(stored)):
            self.written.clear_away(name, into)
        self.written.remove(TRACE_FILE, into)
        return standing

    def _install_tokenizer(self, instead_of: RunRecord | None) -> None:
        if not self.waiting_tokenizer.exists():
            return
        names = os.listdir(self.waiting_tokenizer)
        for name in instead_of.files if instead_of else ():
            if name not in names:  # it would be loaded with the new files
                self.written.clear_away(Path(name).name)
        for name in names:
            self.written.copy(self.waiting_tokenizer / name)
        remove(self.waiting_tokenizer.rename(self.waiting_tokenizer.with_name("tokenizer-draft")))

    def resume(self, wanted: RunRecord, config: Config) -> None:
        """Go on with the stored run. If it is made longer, note how it stood."""
        stored = self.record()
        extensions = stored.extensions
        if wanted.total_steps > stored.total_steps:
            step = self.checkpoints.steps()[0]
            best = stored.best if stored.finished else self._best_at(step)
            earlier = Extension(
                total_steps=stored.total_steps,
                step=step,
                finished=stored.finished,
                best=best,
                adapter_step=stored.adapter_step,
            )
            extensions = [earlier] if stored.finished else [*extensions, earlier]
        self.written.disown(input_paths(config))
        write_record(self.path, self._continued(stored, wanted).replace(extensions=extensions))

    def take_back(self, wanted: RunRecord) -> bool:
        """Put the run back as it stood when it had this length. Returns whether it was finished then."""
        stored = self.record()
        index = [earlier.total_steps for earlier in stored.extensions].index(wanted.total_steps)
        earlier = stored.extensions[index]
        set_aside = self.checkpoints.take_back(earlier.step)
        self._cut_metrics_after(earlier.step)
        finished = earlier.finished and self.has_result() and not stored.installing
        record = self._continued(stored, wanted).replace(best=earlier.best, adapter_step=earlier.adapter_step)
        write_record(self.path, record.replace(finished=finished, extensions=stored.extensions[:index]))
        kept = f" Its last weights are kept as {set_aside[0]}." if set_aside else ""
        log.info(f"The extension to {stored.total_steps:,} steps is taken back, to step {earlier.step:,}.{kept}")
        return finished

    @staticmethod
    def _continued(stored: RunRecord, wanted: RunRecord) -> RunRecord:
        return wanted.replace(files=stored.files, replaces=stored.replaces, installing=stored.installing)

    def _best_at(self, step: int) -> Best:
        try:
            state = read_state(self.checkpoints.path(step))
        except (OSError, ValueError, KeyError, TypeError):  # damaged, which resuming reports
            return Best()
        return Best(best_step=state.best_step, best_eval_loss=state.best_eval_loss, best_metric=state.best_metric)

    def remove_leftovers(self) -> None:
        """What a killed run was in the middle of writing."""
        stored = read_record(self.path)
        names = (*_RESULT_FILES, *_PROGRESS_FILES, RECORD_FILE, *(stored.files if stored else ()))
        leftovers = [path for name in names for path in self.path.glob(f"{PARTIAL}{Path(name).name}-*")]
        leftovers += self.checkpoints.folder.glob(f"{PARTIAL}*step-*")
        for path in leftovers:
            remove(path)

    def describe(self, config: Config, plan: Plan) -> None:
        """Write loratune.yaml and plan.json."""
        self.written.write(SETTINGS_FILE, to_yaml(config.replace(overwrite=False)))
        self.written.write("plan.json", json.dumps(plan.to_dict(), indent=2) + "\n")

    def growing(self) -> AbstractContextManager[None]:
        """Covers the time in which the run adds to its logs."""
        record = self.record()
        names = [METRICS_FILE, *_tracker_folders(record)]
        if record.config["profile"]:
            names.append(TRACE_FILE)
            self.written.keep_if_changed(TRACE_FILE)
        self._cut_metrics_after(record.total_steps)  # sets the file aside if the user has changed it
        return self.written.growing(names)

    def _cut_metrics_after(self, step: int) -> None:
        lines = [line for line in read_history(self.path) if step_of_line(line) <= step]
        self.written.write(METRICS_FILE, "".join(json.dumps(line) + "\n" for line in lines))

    def append_metrics(self, metrics: Metrics) -> None:
        with (self.path / METRICS_FILE).open("a") as file:
            file.write(json.dumps(metrics.to_line()) + "\n")

    def resume_point(self) -> Path | None:
        """The checkpoint to go on from. The metrics of later steps, which are taken again, are dropped."""
        checkpoint = self.checkpoints.newest_whole()
        self._cut_metrics_after(read_state(checkpoint).step if checkpoint else 0)
        if checkpoint:
            log.info(f"Resuming from {checkpoint}.")
        return checkpoint

    def best_or_last(self, last_step: int) -> int:
        """The step of the best evaluation, if its adapter is still there."""
        best_step = self._best_at(last_step).best_step
        if best_step is not None and self.checkpoints.has_adapter(best_step):
            return best_step
        cause = f"{self.checkpoints.path(best_step)} is changed or gone" if best_step else "No evaluation was finite"
        log.warning(f"{cause}, so the run's adapter is the last step's, not the best.")
        return last_step

    def finish(self, card: str, samples: list[Sample], last_step: int, adapter_step: int) -> None:
        """The adapter of `adapter_step` becomes the folder's own. The record says so last."""
        record = self.record()
        chosen = self.checkpoints.path(adapter_step)
        write_record(self.path, record.replace(installing=True))

        self._install_tokenizer(instead_of=record.replaces)
        self.written.copy(chosen / CONFIG_FILE)
        self.written.copy(chosen / WEIGHTS_FILE)
        self.written.write("README.md", card)
        self.written.remove(PREDICTIONS_FILE)
        self.written.remove(SAMPLES_FILE)
        if samples:
            self.written.write(SAMPLES_FILE, json.dumps([asdict(sample) for sample in samples], indent=2) + "\n")

        best = self._best_at(last_step)
        record = record.replace(adapter_step=None if adapter_step == record.total_steps else adapter_step)
        earlier_results = [earlier for earlier in record.extensions if earlier.finished]
        write_record(
            self.path,
            record.replace(finished=True, installing=False, replaces=None, best=best, extensions=earlier_results),
        )
        remove(self._replaced)

    def final_metrics(self) -> dict[str, float | str | None]:
        """The last value of each metric, the best evaluation, and the adapter's step if the run had more."""
        metrics: dict[str, float | str | None] = {**latest(read_history(self.path))}
        record = self.record()
        if record.adapter_step is not None:
            metrics["adapter_step"] = record.adapter_step
        best = record.best
        if best.best_step is not None:
            metrics |= best.model_dump(exclude_none=True)
            metrics["best_checkpoint"] = str(self.checkpoints.path(best.best_step))
        return metrics
