"""Write a base model with its adapter folded in, as a folder that transformers and servers load."""

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loratune.data import stop_strings
from loratune.errors import InputError, RunError
from loratune.export.generation_settings import GENERATION_FILE, generation_settings
from loratune.export.merged_weights import MergedWeights
from loratune.export.shard_writer import write_shards
from loratune.export.tokenizer_files import original_files, write_tokenizer
from loratune.model.spec import ModelSpec
from loratune.system.downloads import find_file
from loratune.system.files import atomic, free_disk_bytes
from loratune.system.internals import ORIGIN_KEY
from loratune.system.sizes import MB, format_size
from loratune.system.terminal import log, progress
from loratune.weights.prequantized import stored_quantization
from loratune.weights.source import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_COPIED = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "NOTICE",
)
_ROOM_FOR_TOKENIZER = 64 * MB


def _model_settings(spec: ModelSpec, base: Path, unties: bool) -> dict[str, Any]:
    """The values of config.json."""
    values = read_json(base / "config.json")
    text = values.get("text_config") or values
    for part in (values, text):
        part.pop("quantization_config", None)
        part.pop(ORIGIN_KEY, None)
        if unties:
            part["tie_word_embeddings"] = False
        if spec.new_token_ids and (part is text or "vocab_size" in part):
            part["vocab_size"] = spec.vocab_size
    return values


def _warn_of_stop_strings(tokenizer: "PreTrainedTokenizerBase | None") -> None:
    markers = [] if tokenizer is None else stop_strings(tokenizer)
    if markers:
        log.warning(
            f"Replies end with {markers[0]}, which is not one token of this model. Give it to your server as a "
            "stop string, or add it to `new_tokens` and train again."
        )


def _copied_files(spec: ModelSpec, base: Path) -> list[Path]:
    found = [find_file(spec.config.model, name, spec.config.revision) for name in _COPIED]
    return [*filter(None, found), *base.glob("*.py")]


def _check_target(out_dir: Path, base: Path) -> None:
    if out_dir == base.resolve():
        raise InputError(f"{out_dir} is the base model, which a merge never overwrites. Name a new folder.")
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise InputError(f"{out_dir} exists and is not an empty folder. Name a new folder, or remove this one.")
    nearest = next(folder for folder in (out_dir, *out_dir.parents) if folder.exists())
    if not nearest.is_dir():
        raise InputError(f"{out_dir} cannot be made, because {nearest} is a file. Name another folder.")
    if out_dir == Path.cwd() or out_dir.is_mount():
        raise InputError(f"{out_dir} cannot be replaced whole, as a merge does. Name a new folder inside it.")


def _check_space(size: int, out_dir: Path) -> None:
    free = free_disk_bytes(out_dir)
    if size + _ROOM_FOR_TOKENIZER > free:
        raise InputError(
            f"The merged model takes {format_size(size)}, and {out_dir} has {format_size(free)} free. "
            "Free some space, or name a folder on another disk."
        )


def _say_what_differs(spec: ModelSpec, unties: bool) -> None:
    """Between the merged model and the one that was trained."""
    config = spec.config
    stored = stored_quantization(spec.model_config)
    if stored:
        log.warning(
            f"{config.model} is stored quantized ({stored}), so the adapter is merged into its dequantized weights, "
            "which keep that rounding. To avoid it, train on the unquantized model with `quantization`."
        )
    elif config.quantization != "none":
        log.info(f"Merging into the original weights, not the {config.quantization} copy that was trained on.")
    if unties:
        log.info("The adapter changes a head or an embedding that are tied, so the merged model stores the two apart.")


def merge(spec: ModelSpec, run_dir: Path, out_dir: Path, tokenizer: "PreTrainedTokenizerBase | None") -> Path:
    """Merge the adapter in `run_dir` into the new folder `out_dir`, which appears whole or not at all."""
    target = out_dir.expanduser().resolve()
    _check_target(target, Path(spec.config.model))
    merged = MergedWeights(spec, run_dir)
    tensors = merged.tensors()
    size = sum(tensor.nbytes for tensor in tensors)
    _check_space(size, target)
    _say_what_differs(spec, merged.unties)
    _warn_of_stop_strings(tokenizer)

    settings = {
        "config.json": _model_settings(spec, merged.base.folder, merged.unties),
        GENERATION_FILE: generation_settings(spec, tokenizer),
    }
    copied = _copied_files(spec, merged.base.folder)
    tokenizer_files = {} if tokenizer is None else original_files(spec, tokenizer)
    try:
        with atomic(target) as folder, progress("Merging", size) as advance:
            folder.mkdir()
            for path in copied:
                shutil.copyfile(path, folder / path.name)
            for name, values in settings.items():
                (folder / name).write_text(json.dumps(values, indent=2) + "\n")
            if tokenizer is not None:
                write_tokenizer(spec, tokenizer, tokenizer_files, folder)
            write_shards(tensors, folder, advance)
    except PermissionError:
        raise InputError(f"There is no permission to write {out_dir}. Name another folder.") from None
    except OSError as error:
        raise RunError(
            f"Cannot write {out_dir}: {error.strerror or error}. Nothing was left there. Mend that, and merge again."
        ) from error
    return out_dir
