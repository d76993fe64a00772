"""The memory of the keys and values that generation keeps."""

from loratune.model.spec import DTYPES, ModelSpec


def token_cache_bytes(spec: ModelSpec) -> int:
    """One token's keys and values in all layers. A hybrid's recurrent layers are counted as if they attended."""
    config = spec.text_config
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * config.num_hidden_layers * key_heads * width * DTYPES[spec.dtype].itemsize


def cache_bytes(spec: ModelSpec, prompt_tokens: int, new_tokens: int, samples: int) -> int:
    """For the samples of one prompt, which is the least that generation runs at once. They share the prompt's."""
    return (prompt_tokens + samples * new_tokens) * token_cache_bytes(spec)
