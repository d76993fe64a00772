"""Find tokens whose rows pretraining never moved, such as a base model's chat markers.

Such rows are zero, or all but equal to each other: only weight decay and the push that every wrong token gets have
touched them. An adapter on the layers cannot tell equal rows apart, so the model cannot learn to write that token.
"""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loratune.model.modules import FrozenEmbedding, FrozenLinear
from loratune.model.network import Network
from loratune.system.terminal import log
from loratune.weights.blocks import FrozenWeight
from loratune.weights.checkpoint import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Of the usual distance between two rows. SmolLM2's chat markers lie at 0.02 in the base model, and at 0.10 to 0.14 in
# its instruct models.
_NEAR = 0.05
_COLUMNS = 128  # evenly spaced ones, which give the distances well enough
_SAMPLE = 256
_FIRST_TOKENS = 300  # they hold the single bytes, some of which no text has
_MOST_NAMED = 12


def _evenly(ids: list[int], count: int) -> list[int]:
    return ids[:: max(1, len(ids) // count)]


def _read_rows(weights: Weights, frozen: FrozenWeight, ids: Tensor) -> Tensor:
    """These tokens' rows, in fewer columns: [tokens, columns]. The table is never held whole."""
    stride = max(1, frozen.format.columns // _COLUMNS)
    rows = torch.empty(len(ids), len(range(0, frozen.format.columns, stride)))
    for start, chunk in weights.row_chunks(frozen):
        inside = (start <= ids) & (ids < start + len(chunk))
        rows[inside] = chunk[:, ::stride][ids[inside] - start].float()
    return rows


def _untrained_in(weights: Weights, frozen: FrozenWeight, ids: list[int], spare: list[int]) -> list[int]:
    """Those of `ids` whose row is near zero, or near the row of another token among `spare`."""
    ids = [token for token in ids if token < frozen.stored_rows]
    spare = [token for token in spare if token < frozen.stored_rows]
    sample = _evenly(list(range(frozen.stored_rows)), _SAMPLE)
    wanted = _read_rows(weights, frozen, torch.tensor(ids + spare + sample))
    rows, spare_rows, sample_rows = wanted.split([len(ids), len(spare), len(sample)])
    limit = _NEAR * torch.pdist(sample_rows).median()

    is_near = torch.cat([torch.cdist(part, spare_rows) < limit for part in rows.split(_SAMPLE)])  # [ids, spare]
    is_other = torch.tensor(ids)[:, None] != torch.tensor(spare)
    is_untrained = (is_near & is_other).any(dim=1) | (rows.norm(dim=1) < limit)
    return torch.tensor(ids)[is_untrained].tolist()


def untrained_tokens(
    network: Network, weights: Weights, tokenizer: "PreTrainedTokenizerBase", ids: Iterable[int]
) -> list[int]:
    """Those of these tokens whose row in the embedding or the head is untrained, and that this run would not train."""
    spec = network.spec
    candidates = sorted(set(map(int, ids)) - set(spec.new_token_ids))
    if not candidates:
        return []
    # Where a vocabulary keeps the tokens that its pretraining text did not have.
    added = sorted(tokenizer.added_tokens_decoder)
    padding = list(range(len(tokenizer), spec.text_config.vocab_size))
    spare = sorted({*range(_FIRST_TOKENS), *_evenly(added, _SAMPLE), *_evenly(padding, _SAMPLE)})

    tables = network.model.get_input_embeddings(), network.model.get_output_embeddings()
    ours = [table for table in tables if isinstance(table, FrozenEmbedding | FrozenLinear)]
    plain = [table for table in ours if table.lora_A is None and table.copy is None]
    found: set[int] = set()
    for frozen in {table.frozen for table in plain}:  # one, if the head is tied
        found.update(_untrained_in(weights, frozen, candidates, spare))
    return sorted(found, key=lambda token: (token not in added, token))


def warn_of_untrained_tokens(
    network: Network, weights: Weights, tokenizer: "PreTrainedTokenizerBase | None", ids: Iterable[int]
) -> None:
    """`ids` are the tokens that the examples train on. Says which of them the model cannot learn, and the remedy."""
    if tokenizer is None:  # `new_tokens` needs one
        return
    token_count = len(tokenizer)
    known = [token for token in ids if token < token_count]
    untrained = untrained_tokens(network, weights, tokenizer, known)
    if not untrained:
        return
    config = network.spec.config
    names = tokenizer.convert_ids_to_tokens(untrained[:_MOST_NAMED])
    texts = [tokenizer.decode([token]) for token in untrained[:_MOST_NAMED]]
    listed = ", ".join(json.dumps(text, ensure_ascii=False) for text in texts)
    if len(untrained) > len(names):
        listed += f" and {len(untrained) - len(names)} more tokens"
    remedy = json.dumps([*config.new_tokens, *names], ensure_ascii=False)
    log.warning(
        f"{config.model} never learnt {listed}, which your examples train on: its rows for them are untrained, and "
        f"LoRA cannot change those. Write `new_tokens: {remedy}` to train the rows too, or use the instruct model."
    )
