"""Our decoder on a tiny model, against the logits that PEFT gave for whole rows."""

import numpy as np
import torch
from torch import Tensor

from loratune.model.decoding.decoder import Decoder
from loratune.model.network import Network

_STEPS = 3


def decoding_distance(network: Network, rows: list[np.ndarray], plain_logits: list[Tensor]) -> float:
    """The worst relative error over the rows' last tokens. Each runs twice, and the first is dropped on the way."""
    chosen = [index for index, ids in enumerate(rows) if len(ids) > _STEPS]
    chosen.sort(key=lambda index: -len(rows[index]))
    prompts = [rows[index][:-_STEPS].tolist() for index in chosen]
    decoder = Decoder(network, prompts, [2] * len(prompts), _STEPS)
    decoder.read_prompts(lambda batches: [network(batch) for batch in batches], sum(map(len, prompts)))

    running = [index for index in chosen for _ in range(2)]
    errors = []
    for place in range(-_STEPS, 0):
        expected = torch.stack([plain_logits[index][place] for index in running])
        errors.append((decoder.logits() - expected).norm(dim=1) / expected.norm(dim=1))
        decoder.advance(torch.tensor([rows[index][place] for index in running]))
        if place == -_STEPS:
            running = [running[row] for row in decoder.drop([row == 0 for row in range(len(running))])]
    return float(torch.cat(errors).max())
