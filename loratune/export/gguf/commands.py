"""The shell commands that serve an exported adapter. Every name in them is quoted for a POSIX shell."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from loratune.config import Config

ADAPTER_FILE = "adapter.gguf"
TEMPLATE_FILE = "chat_template.jinja"
MODELFILE = "Modelfile"
BASE_FILE = "base.gguf"

_SERVED_NAME = "tuned"
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes


@dataclass(frozen=True)
class Serving:
    """What the commands name. Paths are absolute, because the commands run in `out_dir`."""

    config: Config
    adapter_dir: Path
    out_dir: Path
    rank: int
    base_file: Path | None  # None where the user has yet to make it
    has_template: bool
    has_modelfile: bool
    stop_strings: list[str]

    @property
    def model(self) -> str:
        folder = Path(self.config.model)
        return str(folder.absolute()) if folder.is_dir() else self.config.model

    @property
    def revision_option(self) -> list[str]:
        return [f"--revision={self.config.revision}"] if self.config.revision else []


def _convert_base(serving: Serving) -> str:
    folder = shlex.quote(serving.model)
    if not Path(serving.model).is_dir():
        download = shlex.join(["hf", "download", serving.model, *serving.revision_option, "--quiet"])
        folder = f'"$({download})"'
    return f'python "$LLAMA_CPP/convert_hf_to_gguf.py" {folder} --outfile {BASE_FILE}'


def _llama_cpp(serving: Serving) -> str:
    words = ["llama-server", "--model", str(serving.base_file or BASE_FILE), "--lora", ADAPTER_FILE]
    if serving.has_template:
        words += ["--jinja", "--chat-template-file", TEMPLATE_FILE]
    for text in serving.stop_strings:
        words += ["--reverse-prompt", text]
    return shlex.join(words)


def _vllm(serving: Serving) -> str:
    path = str(serving.adapter_dir)
    module = f"{_SERVED_NAME}={path}"
    if "," in path or "=" in path:  # vLLM splits the short form at these
        module = json.dumps({"name": _SERVED_NAME, "path": path})
    rank = min((rank for rank in _VLLM_RANKS if rank >= serving.rank), default=serving.rank)
    words = ["vllm", "serve", serving.model, *serving.revision_option]
    words += ["--enable-lora", "--lora-modules", module, "--max-lora-rank", str(rank)]
    if serving.has_template:
        words += ["--chat-template", TEMPLATE_FILE, "--generation-config", "."]
    return shlex.join(words)


def serving_commands(serving: Serving) -> str:
    """Lines to paste, under comments that hold none of the user's text."""
    lines = [shlex.join(["cd", str(serving.out_dir)])]
    if serving.base_file is None:
        lines += ["", "# The base as a GGUF file, unless you have one. LLAMA_CPP is a clone of llama.cpp."]
        lines.append(_convert_base(serving))
    lines += ["", "# llama.cpp", _llama_cpp(serving)]
    if serving.has_modelfile:
        lines += ["", "# Ollama", f"ollama create {_SERVED_NAME} --file {MODELFILE} && ollama run {_SERVED_NAME}"]
    lines += ["", f"# vLLM, which reads the PEFT adapter itself. Ask it for the model named {_SERVED_NAME}."]
    if serving.stop_strings:
        lines.append("# Give each request the text after --reverse-prompt above as its `stop`.")
    lines.append(_vllm(serving))
    return "\n".join(lines)
