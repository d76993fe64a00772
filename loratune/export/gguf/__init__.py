"""Export an adapter for llama.cpp and Ollama, and say how to serve it."""

import json
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from loratune.data import stop_strings
from loratune.data.tokenizing.template import Template
from loratune.errors import InputError, RunError
from loratune.export.generation_settings import GENERATION_FILE, generation_settings
from loratune.export.gguf.adapter import MERGE_INSTEAD, GgufAdapter, convert_adapter
from loratune.export.gguf.chat_layout import NotExpressible
from loratune.export.gguf.commands import ADAPTER_FILE, BASE_FILE, MODELFILE, TEMPLATE_FILE, Serving, serving_commands
from loratune.export.gguf.modelfile import fits_on_a_line, modelfile
from loratune.model.spec import ModelSpec
from loratune.system.files import atomic
from loratune.system.terminal import log, printable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OLLAMA_NAME = re.compile(r"\w[\w./:-]*")


def _check_folder(out_dir: Path) -> None:
    nearest = next(folder for folder in (out_dir, *out_dir.parents) if folder.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, and an export is a folder. Name a folder.")
    names = ADAPTER_FILE, MODELFILE, TEMPLATE_FILE, GENERATION_FILE
    taken = [name for name in names if os.path.lexists(out_dir / name)]
    if taken:
        raise InputError(f"{out_dir} holds {', '.join(taken)} already. Name another folder, or remove them.")


def _base_file(base: str | None) -> Path | None:
    """The GGUF file that `base` names. None if it names a model in Ollama, or nothing."""
    if base is None:
        return None
    path = Path(base).expanduser().absolute()
    if not path.is_file():
        if path.is_dir() or base.lower().endswith(".gguf") or not _OLLAMA_NAME.fullmatch(base):
            raise InputError(f"The base {base} is neither a file nor a name in Ollama. Name the base's GGUF file.")
        return None
    if not fits_on_a_line(str(path)):
        raise InputError(f"A Modelfile cannot name {path}, which has a quote or a control character. Rename it.")
    return path


def _text_files(
    adapter: GgufAdapter, base: str, tokenizer: "PreTrainedTokenizerBase | None", plain_text: bool
) -> dict[str, str]:
    files = {}
    if tokenizer is None:
        log.warning("This run has no tokenizer, so servers will use the base's own chat template and stop tokens.")
    elif not plain_text:
        files[TEMPLATE_FILE] = Template(tokenizer).source
    try:
        files[MODELFILE] = modelfile(base, f"./{ADAPTER_FILE}", tokenizer, plain_text)
    except NotExpressible as reason:
        log.warning(f"No Modelfile is written, because {reason}. Serve this adapter with llama.cpp or vLLM.")
        return files
    if not adapter.family.ollama_takes_adapters:
        log.warning(
            f"Ollama 0.24 applies no adapter to {adapter.family.architecture} models. If yours refuses this one: "
            f"{MERGE_INSTEAD} Then name that file in the Modelfile's FROM line, and remove its ADAPTER line."
        )
    return files


def _write(adapter: GgufAdapter, texts: dict[str, str], out_dir: Path) -> None:
    """No file appears until all are whole."""
    try:
        with ExitStack() as files:
            adapter.write(files.enter_context(atomic(out_dir / ADAPTER_FILE)))
            for name, text in texts.items():
                files.enter_context(atomic(out_dir / name)).write_text(text, encoding="utf-8")
    except PermissionError:
        raise InputError(f"There is no permission to write {out_dir}. Name another folder.") from None
    except OSError as error:
        raise RunError(f"Cannot write {out_dir}: {error.strerror or error}. Mend that, and export again.") from error


def export_gguf(
    spec: ModelSpec,
    adapter_dir: Path,
    out_dir: Path,
    tokenizer: "PreTrainedTokenizerBase | None",
    base: str | os.PathLike[str] | None = None,
    plain_text: bool = False,
) -> Path:
    """Write the GGUF adapter, a Modelfile and the chat template, and print the commands that serve them.

    `base` is the base model's GGUF file, or its name in Ollama. By default it is base.gguf in `out_dir`.
    With `plain_text`, the adapter was not trained on chats, and is served with no chat template.
    """
    _check_folder(out_dir)
    base_name = None if base is None else os.fspath(base)
    base_file = _base_file(base_name)
    adapter = convert_adapter(spec, adapter_dir)
    texts = _text_files(adapter, str(base_file or base_name or f"./{BASE_FILE}"), tokenizer, plain_text)
    if TEMPLATE_FILE in texts:  # vLLM would stop only at the base's end tokens
        texts[GENERATION_FILE] = json.dumps(generation_settings(spec, tokenizer), indent=2) + "\n"
    _write(adapter, texts, out_dir)

    log.info(f"Wrote {', '.join([ADAPTER_FILE, *texts])} to {out_dir}. To serve them:")
    serving = Serving(
        config=spec.config,
        adapter_dir=adapter_dir.absolute(),
        out_dir=out_dir.absolute(),
        rank=adapter.rank,
        base_file=base_file,
        has_template=TEMPLATE_FILE in texts,
        has_modelfile=MODELFILE in texts,
        stop_strings=[] if tokenizer is None or plain_text else stop_strings(tokenizer),
    )
    print(printable(serving_commands(serving)))
    return out_dir
