"""The memory that generation takes, beside the weights."""

from typing import Any

from loratune.model.spec import DTYPES, ModelSpec

_FP32_BYTES = 4
_COPIES_OF_LOGITS = 6  # while they are filtered and summed


def _attending_layers(config: Any) -> int:
    """A layer of an unknown kind is taken to attend."""
    kinds = getattr(config, "layer_types", None) or []
    return config.num_hidden_layers - sum(kind in ("linear_attention", "mamba", "conv") for kind in kinds)


def token_cache_bytes(spec: ModelSpec, on_cpu: bool = False) -> int:
    """One token's keys and values in all layers, as if none had a window. A CPU keeps them in fp32."""
    config = spec.text_config
    heads = spec.size("num_attention_heads") or 1
    key_heads = spec.size("num_key_value_heads") or heads
    key_width = spec.size("qk_head_dim", "head_dim") or config.hidden_size // heads
    value_width = spec.size("v_head_dim") or key_width
    element_bytes = _FP32_BYTES if on_cpu else DTYPES[spec.dtype].itemsize
    return _attending_layers(config) * key_heads * (key_width + value_width) * element_bytes


def row_bytes(spec: ModelSpec) -> int:
    """What a sample takes however short it is: its logits, and about as much as a hybrid's recurrent states."""
    config = spec.text_config
    depth = spec.size("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")
    states = config.num_hidden_layers * 2 * config.hidden_size * depth
    return (_COPIES_OF_LOGITS * spec.vocab_size + states) * _FP32_BYTES


def cache_bytes(spec: ModelSpec, prompt_tokens: int, new_tokens: int, samples: int, on_cpu: bool = False) -> int:
    """For the samples of one prompt, run at once. They share the prompt's keys and values."""
    return (prompt_tokens + samples * new_tokens) * token_cache_bytes(spec, on_cpu) + samples * row_bytes(spec)
