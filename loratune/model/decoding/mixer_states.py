"""The states of a hybrid's convolutions and recurrences, in transformers' own cache."""

from typing import Any

import torch
from torch import Tensor

from loratune.model.decoding.rows import Compaction, Rows
from loratune.system.pinning import to_device

_KINDS = ("conv_states", "recurrent_states")


def _states(cache: Any) -> dict[tuple[int, str, int], tuple[dict[Any, Any], Any]]:
    """Where each state tensor is held, as a dict and its key there. A layer has one of a kind, or a dict of them."""
    found = {}
    for index, layer in enumerate(cache.layers):
        for kind in _KINDS:
            held = getattr(layer, kind, None)
            holder, keys = (held, list(held)) if isinstance(held, dict) else (vars(layer), [kind])
            for number, key in enumerate(keys):
                if isinstance(holder.get(key), Tensor):
                    found[index, kind, number] = holder, key
    return found


class MixerStates:
    """Each prompt fills a cache of its own, so none is padded. Then they are joined, with a copy for each row."""

    def __init__(self, model_config: Any) -> None:
        self._model_config = model_config
        self._of_prompts: dict[int, Any] = {}
        self._joined: Any = None

    def _new_cache(self) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self._model_config)

    def of_prompt(self, prompt: int) -> Any:
        if prompt not in self._of_prompts:
            self._of_prompts[prompt] = self._new_cache()
        return self._of_prompts[prompt]

    def of_rows(self, rows: Rows) -> Any:
        if self._joined is None:
            self._joined = self._join(rows) if self._of_prompts else self._new_cache()
            self._of_prompts = {}
        return self._joined

    def _join(self, rows: Rows) -> Any:
        """A prompt with nothing cached starts from zeros."""
        joined = next(iter(self._of_prompts.values()))
        states_of = {prompt: _states(cache) for prompt, cache in self._of_prompts.items()}
        for name, (holder, key) in _states(joined).items():
            by_prompt = [torch.zeros_like(holder[key])] * len(rows.prompt_lengths)
            for prompt, states in states_of.items():
                own_holder, own_key = states[name]
                by_prompt[prompt] = own_holder.pop(own_key)
            whole = torch.cat(by_prompt)
            holder[key] = whole.index_select(0, to_device(torch.from_numpy(rows.prompt_of_row), whole.device))
        return joined

    def drop(self, of_rows: Compaction) -> None:
        if self._joined is not None:
            for holder, key in _states(self._joined).values():
                holder[key] = of_rows.apply(holder[key])
