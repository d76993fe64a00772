"""Everything that decides what network is built, and the plain skeleton that it starts from."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from loratune.config import Config
from loratune.errors import InputError
from loratune.system.internals import ORIGIN_KEY
from loratune.system.sizes import GB
from loratune.weights.prequantized import check_can_become, stored_quantization
from loratune.weights.source import auto_class

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class Shortcuts:
    """What may be done to this architecture without changing its result. The self-check decides."""

    packing: bool = True
    padding: bool = True  # it is used only where packing is off
    shared_prefix: bool = True
    chunked_loss: bool = True
    fused_ops: bool = True
    recompute: bool = True
    pieces: bool = True  # it needs packing too
    replay: bool = True
    decoding: bool = True  # on our own cache. It needs packing too
    layer_tuple: int = 0  # the length of the tuple that a layer returns, or 0 for a bare tensor

    @property
    def pads(self) -> bool:
        """Whether a micro-batch is [sequences, longest], padded on the right."""
        return self.padding and not self.packing

    @property
    def one_at_a_time(self) -> bool:
        """Whether a micro-batch is a single sequence."""
        return not (self.packing or self.padding)


@dataclass(frozen=True)
class ModelSpec:
    """All that a process needs to build the same network as every other."""

    config: Config
    model_config: Any  # transformers' config, whose class and attributes differ by architecture
    remote_code: bool = False
    dtype: str = "fp32"  # of activations and small weights
    storage_dtype: str = "fp32"  # of unquantized matrices
    new_token_ids: tuple[int, ...] = ()
    shortcuts: Shortcuts = Shortcuts()

    @property
    def text_config(self) -> Any:
        return self.model_config.get_text_config(decoder=True)

    @cached_property
    def _layer_configs(self) -> list[Any]:
        """Where a size differs by layer, as Gemma 4's head width does, the model's own config refuses to give it."""
        config = self.text_config
        return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]

    def size(self, *names: str) -> int:
        """Architectures name one size in several ways: the first that this one has, in its largest layer, or 0."""
        for name in names:
            values = (getattr(config, name, None) for config in self._layer_configs)
            sizes = [value for value in values if isinstance(value, int) and value > 0]
            if sizes:
                return max(sizes)
        return 0

    @property
    def auto_class_name(self) -> str:
        """The Auto class that loads the model that this adapter fits."""
        return auto_class(self.model_config).__name__

    @property
    def architecture(self) -> dict[str, Any]:
        """The model's config, wherever it was read from."""
        return self.model_config.to_dict() | {ORIGIN_KEY: None}

    @property
    def quantization(self) -> str:
        """The frozen layers' format: the checkpoint's own if it is quantized, else the one that was asked for."""
        stored = stored_quantization(self.model_config)
        wanted = self.config.quantization
        if not stored:
            return wanted
        check_can_become(self.config.model, stored, wanted)
        return wanted if wanted == "fp8" else stored  # the same bytes, with FP8 products

    @property
    def quantizes_on_load(self) -> bool:
        return self.config.quantization != "none" and not stored_quantization(self.model_config)

    @property
    def vocab_size(self) -> int:
        """With any new tokens that lie past the model's own table."""
        return max([self.text_config.vocab_size, *(index + 1 for index in self.new_token_ids)])

    @property
    def _positions(self) -> int | None:
        """How many the model has, if it states a limit."""
        limit = getattr(self.text_config, "max_position_embeddings", None)
        if not limit or limit < 0:
            return None
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") not in ("linear", "dynamic", "yarn"):
            return limit
        # Some configs state the length before scaling.
        unscaled = rope.get("original_max_position_embeddings", limit)
        return max(limit, int(unscaled * (rope.get("factor") or 1)))

    @property
    def max_length(self) -> int:
        """The longest example. A `max_length` past the model's positions is refused."""
        limit = self._positions
        wanted = self.config.max_length
        if not wanted:
            return min(_DEFAULT_MAX_LENGTH, limit or _DEFAULT_MAX_LENGTH)
        if limit and wanted > limit:
            raise InputError(
                f"max_length is {wanted}, and {self.config.model} has {limit} positions. Lower max_length."
            )
        return wanted

    @property
    def longest_prompt(self) -> int:
        """Of those that replies are sampled for: within `max_length`, and leaving positions for `max_new_tokens`."""
        new_tokens = self.config.max_new_tokens
        limit = self._positions
        if limit and new_tokens >= limit:
            problem = f"max_new_tokens is {new_tokens}, and {self.config.model} has {limit} positions"
            raise InputError(f"{problem}. Lower max_new_tokens, to leave some for the prompt.")
        return min(self.max_length, limit - new_tokens) if limit else self.max_length

    @property
    def longest_sequence(self) -> int:
        """Where replies are sampled, `max_length` bounds only their prompt."""
        return self.longest_prompt + self.config.max_new_tokens if self.config.rewards else self.max_length


@contextmanager
def quiet_transformers() -> Iterator[None]:
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class _StacksOnMeta(TorchFunctionMode):
    """accelerate moves a parameter to the meta device once it is made, and a stack of experts can exceed the RAM."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros):
            stack = func(*args, **kwargs | {"device": "meta"})
            if stack.ndim == 3 and stack.nbytes > GB:
                return stack
        return func(*args, **kwargs)


class _NoDrawsOnMeta(TorchFunctionMode):
    """Random weights on the meta device have no values, yet drawing them takes most of a skeleton's time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("normal_", "kaiming_uniform_"):
            weight = args[0] if args else kwargs["tensor"]
            if weight.is_meta:
                return weight
        return func(*args, **kwargs)


def plain_skeleton(spec: ModelSpec) -> Any:
    """The class that the checkpoint declares, with real buffers and no memory for its parameters."""
    from accelerate import init_empty_weights

    model_config = copy.deepcopy(spec.model_config)
    options = {}
    if getattr(spec.text_config, "attn_logit_softcapping", None):
        # SDPA has no soft cap, and some versions of transformers then drop it without a word.
        options["attn_implementation"] = "eager"
    if getattr(model_config, "rescale_every", 0):  # in eval mode RWKV would divide its weights in place
        model_config.rescale_every = 0
    with torch.random.fork_rng(devices=[]), quiet_transformers():
        try:
            with init_empty_weights(include_buffers=False), _StacksOnMeta(), _NoDrawsOnMeta():
                model = auto_class(model_config).from_config(
                    model_config, dtype=DTYPES[spec.dtype], trust_remote_code=spec.remote_code, **options
                )
        except Exception as error:
            raise InputError(
                f"transformers cannot build {spec.config.model}: {' '.join(str(error).split())[:300]}. "
                "Install what it asks for, or check config.json."
            ) from None
        model.tie_weights()
    # The frozen model's own dropout stays off, so that a step depends on its examples alone.
    return model.requires_grad_(False).eval()
