"""Make a config's sizes tiny by the names that transformers' configs use. A name that no rule knows keeps its value."""

import copy
import re
from typing import Any

VOCABULARY = 256
PLAIN_TOKENS = range(4, 192)  # below every special token that is moved
LENGTH_DEPENDENT_ROPE = ("longrope", "dynamic")

_HIDDEN = ("hidden_size", "d_model", "n_embd", "emb_dim")
_HEADS = ("num_attention_heads", "decoder_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_DEPTH = re.compile(r"(num|n)_(hidden_|decoder_)?layers?|decoder_layers|num_blocks|depth|num_layers_per_stack")
_HEAD_WIDTH = re.compile(r"head_?(dim|size)|d_head|dim_head|d_kv|kv_channels|rotary_dim")
# The first match gives a key's ceiling. Windows, chunks and top-k must be shorter than the test rows.
_CEILINGS = {
    r"topk_group|topk_blocks": 1,
    r"experts_per_tok|moe_top_?k|moe_k$|top_k_experts|shared_experts?$|groups?$": 2,
    r"experts$|expert_num$|index.*(block_size|compression|local_tokens)": 4,
    r"window(_size|_len)?$|chunk_(size|length)$|local_attention$|topk$|budget$|floor|rel_extent|compressed": 8,
    r"(state|state_size|rank)$": 16,
    r"intermediate|ffn.*(dim|size)|d_?ff$|dim_ff|_inner$|mlp_dim|feed_forward_size": 96,
    r"multiple_of": 8,
}


def _first(values: dict[str, Any], names: tuple[str, ...]) -> int | None:
    """The value of the first of these names that is an integer."""
    return next((values[name] for name in names if type(values.get(name)) is int), None)


class _Narrower:
    """Heads become few and `divisor` times narrower. What was a multiple of the hidden size stays that multiple."""

    def __init__(self, values: dict[str, Any], divisor: int, outer: "_Narrower | None") -> None:
        """`values` is a config, and `outer` is the narrower of the config that holds it, if any."""
        self.values = values
        self.wanted_divisor = divisor
        self.vocabulary: int = values.get("vocab_size") or (outer.vocabulary if outer else VOCABULARY)
        self.hidden: int = _first(values, _HIDDEN) or (outer.hidden if outer else 64)
        self.heads: int = _first(values, _HEADS) or (outer.heads if outer else max(1, self.hidden // 64))
        self.outer = outer

        width = self.hidden // self.heads
        head_width = _first(values, ("head_dim",)) or width
        self.divisor = divisor if head_width >= 64 else 1
        if self.hidden % (self.heads * self.divisor) == 0 and width <= 512:
            self.new_hidden = min(self.heads, 4) * width // self.divisor
        else:
            self.new_hidden = min(self.hidden, 128)

        rope = str(values.get("rope_parameters") or values.get("rope_type") or "")
        self.keeps_positions: bool = any(kind in rope for kind in LENGTH_DEPENDENT_ROPE)

    def _head_count(self, key: str, value: int) -> int:
        if re.search("key_value|kv_|query_groups", key):
            queries = self.values.get(key.replace("key_value", "attention")) if "key_value" in key else None
            is_grouped = value != (queries or self.heads)
            return min(value, 2 if is_grouped else 4)
        # With few heads, sparse attention's indexer gives tied scores, and top-k breaks a tie by the batch's length.
        if key in ("index_n_heads", "indexer_n_heads"):
            return min(value, 32)
        if key in _HEADS or "attention" in key:
            return min(value, 4)
        # State-space heads together span a multiple of the hidden size.
        return max(1, value * self.new_hidden * self.divisor // self.hidden) if value > 4 else value

    def _token(self, value: int) -> int:
        """A token id or a vocabulary's size. It stays on its side of the vocabulary's end."""
        if value < VOCABULARY or value == self.vocabulary:
            return min(value, VOCABULARY)
        return VOCABULARY + (8 if value > self.vocabulary else -8)

    def _positions(self, key: str, value: int) -> int:
        if self.keeps_positions:
            return value
        return min(value, 8 if key.startswith("original") else 256)

    def _width(self, key: str, value: int) -> int:
        if self.outer and value == self.outer.hidden != self.hidden:  # a tower's output, as wide as the text model
            return self.outer.new_hidden
        if value % self.hidden == 0 or "ssm" in key:
            return value * self.new_hidden // self.hidden
        return min(value, 64)

    def _integer(self, key: str, value: int) -> int:
        if re.search(r"token_(id|index)$|_index$|vocab", key) and "layer_index" not in key:
            return self._token(value)
        if _HEAD_WIDTH.search(key):
            return value // self.divisor if value % self.divisor == 0 else value
        if re.search(r"heads?(_per_layer)?$|query_groups", key):
            return self._head_count(key, value)
        if re.search(r"max_\w*position|n_positions|n_ctx|max_seq_len", key):
            return self._positions(key, value)
        for pattern, ceiling in _CEILINGS.items():
            if re.search(pattern, key):
                return min(value, ceiling)
        if key in _HIDDEN or re.search(r"size|dim|width|channels|d_ssm", key):
            return self._width(key, value)
        return value

    def _nested(self, key: str, values: dict[str, Any]) -> dict[str, Any]:
        is_own_model = bool(_first(values, _HIDDEN))
        inner = _Narrower(values, self.wanted_divisor, self) if is_own_model else copy.copy(self)
        inner.values = self.values | values if key.isdigit() else values  # one layer's entry overrides the rest
        return {name: inner.value(str(name), each) for name, each in values.items()}

    def value(self, key: str, value: Any) -> Any:
        """The tiny model's value for one entry of the config."""
        if isinstance(value, dict):
            return self._nested(key, value)
        if key in ("short_factor", "long_factor") and value:
            return value[:: self.divisor]
        if key.endswith("rope_section") and value:
            parts = [part // self.divisor for part in value[:-1]]
            return [*parts, sum(value) // self.divisor - sum(parts)]
        if isinstance(value, list | tuple):
            return type(value)(self.value(key, each) for each in value)
        if type(value) in (int, float) and re.search(r"soft_?cap|clip_qkv|swiglu_limit", key):
            return min(value, type(value)(2))  # low enough to bite
        if type(value) is int and value > 0:
            return self._integer(key, value)
        return value


def narrowed(values: dict[str, Any], divisor: int) -> dict[str, Any]:
    """A config with few heads that are `divisor` times narrower, and every other size to match."""
    narrower = _Narrower(values | (values.get("text_config") or {}), divisor, None)
    return {key: narrower.value(key, value) for key, value in values.items()}


def shortened(values: dict[str, Any], depth: int, kept: int) -> dict[str, Any]:
    """Only the first `kept` layers of a stack of `depth`."""

    def cut(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            if key == "per_layer_config":
                return {index: own for index, own in value.items() if int(index) < kept}
            return shortened(value, depth, kept)
        if isinstance(value, list | tuple | str) and len(value) == depth and key != "model_type":
            is_by_layer = not isinstance(value, str) or "pattern" in key
            return value[:kept] if is_by_layer else value
        if isinstance(value, list) and re.search(r"(layers|_ids|idxs|indices|indexes)$", key):
            return [each for each in value if type(each) is not int or each < kept]
        if type(value) is int and key == "num_kv_shared_layers":  # counted from the end
            return min(value, kept // 2)
        if type(value) is int and _DEPTH.fullmatch(key):
            return min(value, kept)
        return value

    return {key: cut(key, value) for key, value in values.items()}
