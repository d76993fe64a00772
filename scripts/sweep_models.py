"""Train a tiny model of every causal-LM type for a step, under `single` and `offload`, and compare with plain PEFT.

    python scripts/sweep_models.py results.jsonl                      # every type that has no result yet
    python scripts/sweep_models.py results.jsonl --retry              # and again, each that did not train
    python scripts/sweep_models.py results.jsonl --only llama gpt2
    python scripts/sweep_models.py results.jsonl --docs docs/models.md
    python scripts/sweep_models.py saved.jsonl --adapters             # only the saved adapter, which is much quicker
    python scripts/sweep_models.py vision.jsonl --vision              # the types that are only vision-language models

Each type's saved adapter must also load whole onto the class that its checkpoint declares, and change its logits as
it changes ours. The exit status is 1 if any type is wrong or crashes.
"""

import argparse
import copy
import gc
import json
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

sys.path.insert(0, str(Path(__file__).parent.parent))

from loratune.config import Config
from loratune.errors import InputError
from loratune.model.adapters import initialize, named_adapters, peft_settings, read_adapter, save_adapter
from loratune.model.adapters.files import Key
from loratune.model.network import Network
from loratune.model.spec import ModelSpec, Shortcuts
from loratune.operations import preparation
from loratune.plan.trace import Tracer
from loratune.selfcheck.comparison import Outcome
from loratune.selfcheck.shrink import PLAIN_TOKENS
from loratune.selfcheck.tiny_model import brief, build_tiny_model, randomize
from loratune.weights.checkpoint import Weights
from loratune.weights.layout import unwrapped
from loratune.weights.source import fetch_weights, read_model_config
from tests import reference

TOLERANCE = 1e-4
CPU_SECONDS = 120
ADDRESS_SPACE = 12 * 2**30
SHORTCUTS = ("packing", "padding", "chunked_loss", "fused_ops", "recompute", "replay")
START = "<!-- sweep -->\n"
END = "<!-- /sweep -->\n"
CAUSAL_TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VISION_TYPES = [kind for kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if kind not in CAUSAL_TYPES]

# transformers renames `sconv.weight_proj` to `sconv.weight_proj.weight` in any key, so no file gets an adapter on that
# module into PEFT. Their plan says so.
PEFT_CANNOT_LOAD = ("inkling2", "inkling2_loop", "inkling2_text", "inkling2_loop_text")

INDEXER = dict(indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=256, indexer_budget=64, indexer_compress_ratio=4)
# Values that transformers' default configs lack, and without which they build no usable causal model.
COMPLETIONS = {
    **{kind: {"is_decoder": True} for kind in [*MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation"]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8, "kv_n_heads": 4}},
    "deepseek_v2": {"num_experts_per_tok": 6, "first_k_dense_replace": 1},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6, "first_k_dense_replace": 1},
    "emu3": {"vocabulary_map": {}},
    # At all 35 layers, plain PEFT's own fp32 gradients are 6e-4 from its fp64 ones.
    "gemma3n_text": dict(num_hidden_layers=10, num_kv_shared_layers=5, activation_sparsity_pattern=[0.95] + [0.0] * 9),
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"is_decoder": True, "hash_seed": 0},  # or it hashes at random in each pass
    "xlm": {"is_decoder": True, "causal": True},
    "xmod": {"is_decoder": True, "default_language": "en_XX"},
}

# Functions with which a model rounds its own activations. An input that differs by a millionth can flip a code, which
# moves even plain PEFT's own gradients by more than 1e-4. Both sides run without them.
ROUNDINGS = {"kolibri1_1": "transformers.models.kolibri1_1.modeling_kolibri1_1.nvfp4_fake_quantize"}


def save_tiny(kind, folder, **changes):
    """A checkpoint laid out as published ones are: a multimodal one has its towers, and its own names."""
    torch.manual_seed(7)
    tiny_config, model = build_tiny_model(AutoConfig.for_model(kind, **COMPLETIONS.get(kind, {}) | changes))
    if type(model.config) is not type(tiny_config):
        model = AutoModelForImageTextToText.from_config(tiny_config)
        randomize(model, torch.float32)
    model.save_pretrained(folder)
    return str(folder)


def declared_model(folder):
    """The class that config.json names, as a server would pick it."""
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def plain_network(model, **keys):
    """Ours, with no shortcuts and no weights yet."""
    config = Config(model=model, **keys)
    shortcuts = Shortcuts(**dict.fromkeys((*SHORTCUTS, "shared_prefix", "pieces"), False))
    return Network(ModelSpec(config, read_model_config(config)[0], shortcuts=shortcuts))


def save_peft_adapter(folder, model):
    """PEFT's own adapter, on the modules that loratune's `all-linear` means. Its B is not zero."""
    targets = {"target_modules": "all-linear"}
    with suppress(InputError):
        ours = peft_settings(plain_network(model, lora_r=4, lora_alpha=8))
        targets = {key: value for key, value in ours.items() if key.startswith("target_") or key.endswith("_pattern")}
    torch.manual_seed(1)
    settings = LoraConfig(r=4, lora_alpha=8, task_type="CAUSAL_LM", **copy.deepcopy(targets))
    adapted = get_peft_model(declared_model(model), settings)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    adapted.save_pretrained(folder)
    # PEFT shortens a long list as it saves, and the short names may then match stacked experts too.
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | targets))
    return str(folder)


@torch.no_grad()
def moved_network(model):
    """Ours, loaded on the CPU, with an adapter whose B is not zero. Also its weights."""
    network = plain_network(model, lora_r=4, lora_alpha=8)
    weights = Weights(fetch_weights(network.spec.config), network.layout)
    weights.check(network.weight_names)
    for block in (*network.outer_blocks, *network.layer_blocks):
        weights.load_small(block, torch.device("cpu"))
        block.bind(weights.read_block(block))
    initialize(network, weights)
    for key, parameter in named_adapters(network).items():
        if "lora_B" in key:
            parameter.normal_(std=0.05)
    return network, weights


@torch.no_grad()
def check_saved_adapter(model, folder, row):
    """Save our adapter, load it onto the declared class with PEFT, and compare what it does to the logits there."""

    def logits(module):
        return module(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits

    network, weights = moved_network(model)
    with network.without_adapters():
        before = logits(network.model)
    change = logits(network.model) - before
    folder.mkdir()
    save_adapter(network, folder)

    base = declared_model(model)
    before = logits(base)
    adapted = PeftModel.from_pretrained(base, folder).eval()
    report = adapted.load_adapter(folder, "default")  # again, since only this call reports the keys
    expected = logits(adapted) - before

    # vLLM finds an adapter's modules as it finds the checkpoint's, apart from the wrappers around the text model.
    prefix = f"{base.base_model_prefix}."
    in_checkpoint = {unwrapped(key.removeprefix(prefix)) for key in weights.stored}
    modules = {Key.parse(key).module for key in read_adapter(str(folder), shapes_only=True)}
    renamed = [name for name in modules if f"{unwrapped(name.removeprefix(prefix))}.weight" not in in_checkpoint]
    return {
        "unloaded": [*report.missing_keys, *report.unexpected_keys],
        "adapter_error": float((change - expected).norm() / expected.norm()),  # not a number if nothing changes
        "renamed": sorted({name.rpartition(".")[2] for name in renamed}),
    }


@contextmanager
def streaming():
    """A tiny model fits anywhere, so the offload plan is edited to keep everything on disk. Yields the specs."""
    make_plan = preparation.make_plan
    specs = []

    def on_disk(spec, *args):
        specs.append(spec)
        with mock.patch.object(Tracer, "_trace", side_effect=NotImplementedError):  # an estimate is far quicker
            plan = make_plan(spec, *args)
        if plan.tiers is None:
            return plan
        layers = len(plan.tiers.layer_homes)
        inputs = {"device": 0, "host": 0, "disk": 2**26}
        tiers = replace(plan.tiers, layer_homes=["disk"] * layers, tables_on_disk=True, input_bytes=inputs)
        return replace(plan, tiers=tiers, recomputed_layers=layers)

    with mock.patch.object(preparation, "make_plan", on_disk):
        yield specs


def peft_step(model, adapter, rows):
    """Where PEFT garbles the keys of what it has saved itself, its renaming is switched off."""
    with warnings.catch_warnings(), suppress(UserWarning):
        warnings.filterwarnings("error", "(?s).*missing adapter keys")
        return reference.peft_step(declared_model(model), adapter, rows)
    with mock.patch("peft.utils.transformers_weight_conversion.build_peft_weight_mapping", return_value=[]):
        return reference.peft_step(declared_model(model), adapter, rows)


def distance(ours, expected):
    """Where one side has no gradient for an adapter, as for an expert that no token chose, it counts as zero."""
    zeros = {key: torch.zeros_like(value) for key, value in (ours[1] | expected[1]).items()}
    return Outcome(ours[0], zeros | ours[1]).distance(Outcome(expected[0], zeros | expected[1]))


def train(model, adapter, rows, expected, folder):
    errors = []
    for strategy in ("single", "offload"):
        keys = {"strategy": strategy, "micro_batch_tokens": 96, "offload_dir": folder / "spill"}
        with streaming() as specs:
            errors.append(distance(reference.our_step(model, adapter, rows, folder / strategy, **keys), expected))
    off = [name for name in SHORTCUTS if not getattr(specs[0].shortcuts, name)]
    return {"error": float(torch.tensor(errors).max()), "off": off}  # torch's max keeps a NaN


def examine(kind, folder, adapters_only=False, **changes):
    """One type's result. Its `status` says how far it came."""
    stage = "unbuilt"
    try:
        model = save_tiny(kind, folder / "model", **changes)
        vocabulary = min(PLAIN_TOKENS.stop, AutoConfig.from_pretrained(model).get_text_config(decoder=True).vocab_size)
        rows = reference.token_rows(vocab=vocabulary)
        result = {}
        if not adapters_only:
            stage = "peft fails"
            adapter = save_peft_adapter(folder / "adapter", model)
            expected = peft_step(model, adapter, rows)
            if not all(gradient.isfinite().all() for gradient in expected[1].values()):
                raise ValueError("its gradients are not finite")
            stage = "crashes"
            result = train(model, adapter, rows, expected, folder)
        stage = "crashes"
        result |= check_saved_adapter(model, folder / "saved", rows[0])
    except Exception as error:
        status = "refused" if stage == "crashes" and isinstance(error, InputError) else stage
        message = str(error).replace(f"{folder}/model", kind).replace(f"{folder}/", "") or repr(error)
        return {"status": status, "reason": brief(RuntimeError(message)), "traceback": traceback.format_exc()}
    loads = not result["unloaded"] and result["adapter_error"] <= TOLERANCE
    if not result.get("error", 0) <= TOLERANCE or not (loads or kind in PEFT_CANNOT_LOAD):
        return {"status": "wrong", **result}
    if adapters_only:
        return {"status": "loads" if loads else "loads in part", **result}
    return {"status": "trains", **result}


def describe(result):
    if "reason" in result:
        return result["reason"]
    text = f"the adapter's effect is off by {result['adapter_error']:.0e}, {len(result['unloaded'])} keys do not load"
    if "error" in result:
        text = f"a step is off by {result['error']:.0e} with {result['off']} off, {text}"
    return text


def _child(kind, folder, adapters_only, pipe):
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    os.environ["LORATUNE_CACHE"] = f"{folder}/cache"
    with mock.patch(ROUNDINGS[kind], lambda x: x) if kind in ROUNDINGS else nullcontext():
        pipe.send(examine(kind, Path(folder), adapters_only))


def examine_within_limits(kind, adapters_only):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_child, args=(kind, folder, adapters_only, sender))
        child.start()
        sender.close()
        try:
            return receiver.recv()
        except EOFError:
            return {"status": "crashes", "reason": "it ran out of time or memory"}
        finally:
            child.join()


def table(results):
    """The results as docs/models.md shows them."""
    counts = Counter(result["status"] for result in results.values())
    groups = defaultdict(list)
    for kind, result in sorted(results.items()):
        off = ", ".join(result.get("off", ())).replace("_", " ")
        groups[result["status"], off and f"without {off}"].append(f"`{kind}`")
    possible = len(results) - counts["unbuilt"] - counts["peft fails"]
    worst = max(result["error"] for result in results.values() if "error" in result)
    unloaded = [f"`{kind}`" for kind, result in sorted(results.items()) if result.get("unloaded")]
    alone = [kind for kind, result in results.items() if {"packing", "padding"} <= set(result.get("off", ()))]
    lines = [
        f"transformers {transformers.__version__} has {len(results)} causal-LM types.",
        f"Plain PEFT trains a tiny model of {possible}.",
        f"Of those, **{counts['trains']} train ({counts['trains'] / possible:.1%})**, {counts['refused']} are refused,",
        f"{counts['crashes']} crash, and the number that are **wrong is {counts['wrong']}**.",
        f"The largest relative error in a loss or a gradient is {worst:.1e}.",
        f"Types that run one example at a time: {len(alone)}.",
        "",
        "| Trains | Count | Types |",
        "|---|---|---|",
        *(
            f"| {off or 'with every shortcut'} | {len(kinds)} | {', '.join(kinds)} |"
            for (status, off), kinds in sorted(groups.items())
            if status == "trains"
        ),
        "",
        f"Plain PEFT does not load some `all-linear` adapters, even its own, for: {', '.join(unloaded) or 'none'}.",
        "",
        "| Type | Result | Message |",
        "|---|---|---|",
    ]
    names = {"unbuilt": "no tiny model", "peft fails": "plain PEFT fails"}
    for kind, result in sorted(results.items(), key=lambda item: (item[1]["status"], item[0])):
        status = result["status"]
        if status != "trains":
            message = describe(result).split(". ")[0].replace("|", "/")
            lines.append(f"| `{kind}` | {names.get(status, status)} | {message} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a JSON-lines file, which is appended to")
    parser.add_argument("--only", nargs="+", choices=CAUSAL_TYPES + VISION_TYPES, metavar="TYPE")
    parser.add_argument("--retry", action="store_true")
    parser.add_argument("--adapters", action="store_true", help="check the saved adapter, and train no step")
    parser.add_argument("--vision", action="store_true", help="the vision-language types that have no causal class")
    parser.add_argument("--docs", type=Path, help="a page whose table is rewritten")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("loratune").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, LORATUNE_CACHE=f"{folder}/cache"):
        # A first run imports for seconds, which each child would repeat.
        examine("llama", Path(folder), options.adapters)
    gc.freeze()

    lines = options.results.read_text().splitlines() if options.results.exists() else []
    results = {result["type"]: result for result in map(json.loads, lines)}
    passed = ("trains", "loads")
    done = {kind for kind, result in results.items() if result["status"] in passed or not options.retry}
    kinds = VISION_TYPES if options.vision else CAUSAL_TYPES
    for kind in options.only or [kind for kind in kinds if kind not in done]:
        result = {"type": kind, **examine_within_limits(kind, options.adapters)}
        results[kind] = result
        with options.results.open("a") as file:
            file.write(json.dumps(result) + "\n")
        print(kind, result["status"], describe(result), flush=True)
    if options.docs:
        page = options.docs.read_text()
        options.docs.write_text(page[: page.index(START)] + START + table(results) + page[page.index(END) :])
    print(dict(Counter(result["status"] for result in results.values())))
    return any(result["status"] in ("wrong", "crashes") for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
