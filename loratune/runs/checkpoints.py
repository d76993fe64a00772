"""checkpoints/step-N/: a PEFT adapter, the optimizer's state, and state.json with the checksums of them all."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from loratune.errors import InputError, RunError
from loratune.model.adapters import CONFIG_FILE, WEIGHTS_FILE, named_adapters, save_adapter
from loratune.model.network import Network
from loratune.runs.host_copy import to_host
from loratune.runs.record import refuse_newer_format
from loratune.system.files import PARTIAL, atomic, file_digest, remove, set_aside, write_text
from loratune.system.terminal import log

FORMAT = 1
OPTIMIZER_FILE = "optimizer.safetensors"
_STATE_FILE = "state.json"
_TAKEN_BACK = "taken-back-"


@dataclass
class State:
    """The step fixes the position in the data, the learning rate and every dropout mask."""

    step: int = 0
    loss_scale: float = 1.0
    steps_at_scale: int = 0
    best_step: int | None = None
    best_eval_loss: float | None = None  # at the best step
    best_metric: float | None = None  # of `metric_for_best_model`, where that is not the loss
    evaluations_since_best: int = 0
    ended_short_of: int | None = None  # the run's total steps, if it ended early here. A longer run goes on
    owes_evaluation: bool = False  # this step's was stopped by a function of `rewards` or `metrics`


def _checksum(values: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def read_state(checkpoint: Path) -> State:
    return State(**json.loads((checkpoint / _STATE_FILE).read_text())["state"])


def _write_state(checkpoint: Path, state: State, digests: dict[str, str]) -> None:
    values: dict[str, object] = {"format": FORMAT, "state": asdict(state), "files": digests}
    write_text(checkpoint / _STATE_FILE, json.dumps({**values, "checksum": _checksum(values)}, indent=2) + "\n")


def step_of(path: Path) -> int | None:
    """The step, if this is the path of a run's checkpoint."""
    match = re.fullmatch(rf"(?:{_TAKEN_BACK})?step-(\d+)", path.name)
    return int(match[1]) if match and path.parent.name == "checkpoints" else None


def saved_digests(checkpoint: Path) -> dict[str, str]:
    """The SHA-256 that each file had when it was saved. Empty if state.json is absent or damaged."""
    try:
        values = json.loads((checkpoint / _STATE_FILE).read_text())
        refuse_newer_format(values["format"], FORMAT, checkpoint)
        checksum = values.pop("checksum")
        return values["files"] if checksum == _checksum(values) else {}
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _is_whole(checkpoint: Path, only: Collection[str] | None = None) -> bool:
    digests = {name: digest for name, digest in saved_digests(checkpoint).items() if only is None or name in only}
    try:
        return bool(digests) and all(file_digest(checkpoint / name) == digest for name, digest in digests.items())
    except OSError:
        return False


def _is_untouched(checkpoint: Path) -> bool:
    """Whether all that it holds is as the run wrote it. Files may have been deleted, as to save space."""
    digests = saved_digests(checkpoint)
    if not digests or checkpoint.is_symlink():
        return False
    names = set(os.listdir(checkpoint)) - {_STATE_FILE}
    return names <= set(digests) and all(file_digest(checkpoint / name) == digests[name] for name in names)


def _rename(checkpoint: Path, prefix: str) -> Path:
    target = checkpoint.with_name(prefix + checkpoint.name)
    if target.exists():
        set_aside(target)
    return checkpoint.rename(target)


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Newest first."""
        steps = map(step_of, self.folder.glob("step-*"))
        return sorted((step for step in steps if step is not None), reverse=True)

    def newest(self) -> Path | None:
        return next(map(self.path, self.steps()), None)

    def any_is_whole(self) -> bool:
        return any(_is_whole(self.path(step)) for step in self.steps())

    def has_adapter(self, step: int) -> bool:
        """Whether this step's adapter is as it was saved. The optimizer's state may be gone."""
        return _is_whole(self.path(step), only=(CONFIG_FILE, WEIGHTS_FILE))

    def newest_whole(self) -> Path | None:
        """Damaged ones are set aside, if there is one to fall back to."""
        paths = [self.path(step) for step in self.steps()]
        if not paths:
            return None
        whole = next(filter(_is_whole, paths), None)
        if whole is None:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or start again with `overwrite: true`."
            )
        for damaged in paths[: paths.index(whole)]:
            aside = _rename(damaged, "damaged-")
            log.warning(f"{damaged} is damaged, so the run goes on from {whole}. It is kept as {aside.name}.")
        return whole

    def save(self, network: Network, optimizer: dict[str, Tensor], state: State) -> None:
        parameters = named_adapters(network)
        on_host = to_host({**parameters, **optimizer})
        adapter = {name: on_host[name] for name in parameters}
        if not all(tensor.isfinite().all() for tensor in adapter.values()):
            raise RunError(f"Step {state.step} made the adapter non-finite, so it is not saved. Lower `learning_rate`.")

        with atomic(self.path(state.step)) as folder:
            folder.mkdir()
            save_adapter(network, folder, adapter)
            save_file({name: on_host[name] for name in optimizer}, folder / OPTIMIZER_FILE)
            files = sorted(folder.iterdir())
            _write_state(folder, state, {path.name: file_digest(path) for path in files})
            for path in files:  # safetensors ignores the umask, and lets only the owner read
                shutil.copymode(folder / _STATE_FILE, path)

    def amend(self, state: State) -> None:
        """Replace the state of a step that is saved already."""
        checkpoint = self.path(state.step)
        _write_state(checkpoint, state, saved_digests(checkpoint))

    def prune(self, newest: int, also: Collection[int | None]) -> None:
        """Keep the `newest` few, the steps in `also`, and any that the user has changed or added to."""
        for step in self.steps()[newest:]:
            if step not in also and _is_untouched(self.path(step)):
                self._delete(self.path(step))

    def clear(self, into: Path | None = None) -> None:
        """Delete them all, or move them `into` a folder. One that the user has changed gets another name."""
        for path in sorted(self.folder.glob("*step-*")):
            if step_of(path) is None:
                continue
            if not _is_untouched(path):
                log.warning(f"{path} is not as the run wrote it, so it is kept as {set_aside(path).name}.")
            elif into is None:
                self._delete(path)
            else:
                into.mkdir(parents=True, exist_ok=True)
                remove(into / path.name)
                path.rename(into / path.name)

    def take_back(self, step: int) -> list[Path]:
        """Rename those after `step`, so that the run no longer resumes from them. Returns them, newest first."""
        return [_rename(self.path(later), _TAKEN_BACK) for later in self.steps() if later > step]

    def _delete(self, checkpoint: Path) -> None:
        # Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name.
        remove(checkpoint.rename(self.folder / f"{PARTIAL}old-{checkpoint.name}"))
