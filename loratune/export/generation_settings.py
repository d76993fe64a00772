"""generation_config.json, from which transformers and vLLM learn where a reply ends."""

from typing import TYPE_CHECKING, Any

from loratune.data import stop_token_ids
from loratune.model.spec import ModelSpec
from loratune.system.downloads import find_file
from loratune.system.internals import DERIVED_KEY
from loratune.weights.source import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

GENERATION_FILE = "generation_config.json"


def generation_settings(spec: ModelSpec, tokenizer: "PreTrainedTokenizerBase | None") -> dict[str, Any]:
    """The base's values, which also stop at the end token that was trained."""
    from transformers import GenerationConfig

    path = find_file(spec.config.model, GENERATION_FILE, spec.config.revision)
    values = read_json(path) if path else GenerationConfig.from_model_config(spec.model_config).to_diff_dict()
    values.pop(DERIVED_KEY, None)  # or transformers may take the end token from config.json again
    if tokenizer is None:
        return values
    own_ends = values.get("eos_token_id")
    if not isinstance(own_ends, list):
        own_ends = [own_ends]
    ends = dict.fromkeys([*stop_token_ids(tokenizer), *own_ends])
    values["eos_token_id"] = [end for end in ends if end is not None] or None
    return values
