"""Which shortcuts are exact for an architecture: each is tried on a tiny model, against plain transformers and PEFT."""

import json
import tempfile
import warnings
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from loratune.errors import InputError
from loratune.model.adapters.files import Key
from loratune.model.network import Network
from loratune.model.spec import DTYPES, ModelSpec, Shortcuts, quiet_transformers
from loratune.model.targets.experts import key_that_freezes_experts
from loratune.selfcheck.comparison import Comparison, Outcome
from loratune.selfcheck.shrink import PLAIN_TOKENS
from loratune.selfcheck.tiny_model import NoTinyModel, brief, build_tiny_model
from loratune.system import files
from loratune.system.caches import cache_file, code_digest
from loratune.system.terminal import log
from loratune.weights.source import has_text_only_class


class Verdict(NamedTuple):
    """The shortcuts that are exact, and a note for the plan on each that is not."""

    shortcuts: Shortcuts
    notes: list[str]


TOLERANCE = 1e-3  # rounding in fp32 stays below it, and a shortcut that is wrong is off by percents
_OFF = {  # in the order of trial
    "chunked_loss": "The chunked loss is off, so whole logits take memory",
    "packing": "Packing is off, so examples cannot run end to end",
    "padding": "Padded batches are off too, so examples run one at a time",
    "shared_prefix": "Prefix sharing is off, so a system prompt is computed for each example",
    "fused_ops": "Fused ops are off, so layers run as transformers wrote them",
    "recompute": "Recomputing is off, so every layer keeps its activations",
    "pieces": "Layers in pieces are off, so a long row takes more memory",
    "replay": "Layer replay is off, so offload and device_map run a micro-batch at a time",
    "decoding": "Batched decoding is off, so replies come from transformers' generate, a prompt at a time",
}
_NONE = Shortcuts(**dict.fromkeys(_OFF, False))


def rope_threshold(text_config: Any) -> int | None:
    """The length past which RoPE's frequencies depend on the longest example that is running."""
    rope = getattr(text_config, "rope_parameters", None) or getattr(text_config, "rope_scaling", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    limits = []
    for own in (rope, *by_layer_type):
        kind = own.get("rope_type") or own.get("type")
        if kind == "dynamic":
            limits.append(text_config.max_position_embeddings)
        elif kind in ("longrope", "su"):
            name = "original_max_position_embeddings"
            limits.append(own.get(name) or getattr(text_config, name, text_config.max_position_embeddings))
    return min(limits, default=None)


def _in_any_layer(target: str) -> str:
    *parents, own = target.split(".")
    return f"experts.{own}" if parents[-1:] == ["experts"] else own


def _tiny_settings(spec: ModelSpec) -> dict[str, Any]:
    """The user's adapter at a small rank. Targets lose their layer numbers, which the tiny model may not have."""
    config = spec.config
    targets = sorted({_in_any_layer(target) for target in config.target_modules})
    frozen = key_that_freezes_experts(config) is not None
    fixed = {"lora_r": 4, "lora_alpha": 8, "lora_dropout": 0, "use_rslora": False, "quantization": "none"}
    copied = sorted({_in_any_layer(name) for name in config.modules_to_save})
    trained = {"target_modules": targets, "modules_to_save": copied, "freeze_experts": frozen}
    return {**fixed, **trained, "use_dora": config.use_dora, "ensure_weight_tying": config.ensure_weight_tying}


def _tiny_spec(spec: ModelSpec, tiny_config: Any) -> ModelSpec:
    new_token_ids = tuple(PLAIN_TOKENS[:2]) if spec.new_token_ids else ()
    config = spec.config.replace(**_tiny_settings(spec), max_length=None)
    return ModelSpec(config, tiny_config, spec.remote_code, "fp32", spec.storage_dtype, new_token_ids, _NONE)


def _fault(comparison: Comparison, shortcuts: Shortcuts, expected: Outcome) -> str | None:
    try:
        distance = comparison.ours(shortcuts).distance(expected)
    except Exception as error:  # a model may refuse a shortcut in any way
        return f"fails ({brief(error)})"
    return None if distance <= TOLERANCE else f"moves the loss or a gradient by {distance:.1%}"


def _decoding_fault(comparison: Comparison, shortcuts: Shortcuts) -> str | None:
    if not shortcuts.packing:  # then it is not used
        return None
    try:
        distance = comparison.decoding_distance(shortcuts)
    except Exception as error:
        return f"fails ({brief(error)})"
    return None if distance <= TOLERANCE else f"moves a token's logits by {distance:.1%}"


def _prepare(spec: ModelSpec, folder: Path) -> tuple[Comparison, Outcome]:
    try:
        tiny_config, tiny_model = build_tiny_model(spec.model_config, spec.remote_code, DTYPES[spec.storage_dtype])
        tiny = _tiny_spec(spec, tiny_config)
        longest = min(tiny.max_length, rope_threshold(tiny.text_config) or tiny.max_length)
        comparison = Comparison(tiny, tiny_model, longest, folder)
        if not comparison.is_causal():
            raise InputError(
                f"{spec.config.model} is not causal: its prediction at a token depends on later ones, so it would "
                "learn to copy them. Use a causal language model, such as Llama, Qwen or Gemma."
            )
        return comparison, comparison.plain(Network(tiny))
    except InputError:
        raise
    except Exception as error:
        raise NoTinyModel(brief(error)) from error


def _first_exact(spec: ModelSpec, comparison: Comparison, expected: Outcome) -> Shortcuts:
    """Where the trials start. Most architectures take every shortcut, which one run shows."""
    all_but_replay = Shortcuts(replay=False, decoding=False)  # replay must first know what a layer returns
    if not _fault(comparison, all_but_replay, expected):
        return all_but_replay
    fault = _fault(comparison, _NONE, expected)
    if fault:
        raise InputError(
            f"loratune cannot train {spec.config.model} exactly: on a tiny copy of it, even with no "
            f"shortcuts, loratune's way {fault}. Train this model with plain PEFT."
        )
    return _NONE


def _examine(spec: ModelSpec, folder: Path) -> Verdict:
    comparison, expected = _prepare(spec, folder)
    shortcuts = _first_exact(spec, comparison, expected)
    shortcuts = replace(shortcuts, layer_tuple=comparison.layer_tuple)
    untried = [name for name in _OFF if not getattr(shortcuts, name)]
    notes = []
    for shortcut in untried:
        trial = replace(shortcuts, **{shortcut: True})
        fault = _decoding_fault(comparison, trial) if shortcut == "decoding" else _fault(comparison, trial, expected)
        if fault:
            notes.append(f"{_OFF[shortcut]}: on a tiny copy of this architecture it {fault}.")
        else:
            shortcuts = trial
    if comparison.unread_by_peft:
        modules = sorted({Key.parse(key).module.rpartition(".")[2] for key in comparison.unread_by_peft})
        notes.append(
            f"Plain PEFT does not load this architecture's adapters on {', '.join(modules)}. "
            "Use the result through `loratune merge`, or leave those out of `target_modules`."
        )
    return Verdict(shortcuts, notes)


def _cache_file(spec: ModelSpec) -> Path:
    settings = _tiny_settings(spec), spec.storage_dtype, bool(spec.new_token_ids)
    code = code_digest("selfcheck model weights kernels", "torch transformers peft")
    return cache_file("selfcheck", spec.architecture, settings, code)


def _cached_verdict(spec: ModelSpec) -> Verdict:
    path = _cache_file(spec)
    with suppress(OSError, ValueError, TypeError, KeyError):  # absent or damaged
        stored = json.loads(path.read_bytes())
        return Verdict(Shortcuts(**stored["shortcuts"]), stored["notes"])
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        quiet_transformers(),
        warnings.catch_warnings(action="ignore"),
        tempfile.TemporaryDirectory() as folder,
    ):
        torch.default_generator.manual_seed(0)
        shortcuts, notes = _examine(spec, Path(folder))
    if not spec.remote_code:  # which can change while its config does not
        try:
            files.write_text(path, json.dumps({"shortcuts": asdict(shortcuts), "notes": notes}))
        except OSError as error:
            log.warning(f"The self-check will run again: cannot write {path} ({error.strerror}). Set LORATUNE_CACHE.")
    return Verdict(shortcuts, notes)


def _without_tiny_model(spec: ModelSpec, error: NoTinyModel) -> Verdict:
    # Only the tiny model shows that such a model predicts text from text alone.
    if not spec.remote_code and not has_text_only_class(spec.model_config.model_type):
        raise InputError(
            f"loratune cannot show that it trains the text half of {spec.config.model} exactly: a tiny copy of it does "
            f"not run on text alone ({error}). Train this model with plain PEFT."
        )
    note = (
        f"The self-check could not run a tiny copy of this architecture ({error}). So nothing was compared, and "
        "packing, padded batches, the chunked loss, fused ops, recomputing and layer replay are off, which takes time "
        "and memory."
    )
    return Verdict(_NONE, [note])


def check_architecture(spec: ModelSpec) -> Verdict:
    """Try each shortcut on a tiny model of this architecture, or recall the result. An inexact model is refused."""
    try:
        shortcuts, notes = _cached_verdict(spec)
    except NoTinyModel as error:  # not cached, since the cause may pass
        return _without_tiny_model(spec, error)
    threshold = rope_threshold(spec.text_config)
    if not shortcuts.one_at_a_time and threshold and spec.longest_sequence > threshold:
        cause = f"past {threshold} tokens this model's RoPE depends on the longest example that is running"
        lost = [name for name in ("packing", "padding") if getattr(shortcuts, name)]
        notes = [*notes, *(f"{_OFF[name]}: {cause}. Lower max_length to batch them." for name in lost)]
        return Verdict(replace(shortcuts, packing=False, padding=False), notes)
    return Verdict(shortcuts, notes)
