"""At real widths, decoding never empties the card's queue, and never unpacks a whole weight."""

from standin import counts, hollow_checkpoint
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig

from loratune.generate.completions import complete
from loratune.generate.sample import Sample
from loratune.generate.sampling import Sampling
from loratune.generate.stops import Stops
from tests.cards.sizes.conftest import SIZES
from tests.generate.models import placed_model


def test_a_token_in_nf4_takes_no_wait_and_no_unpacking(tmp_path, monkeypatch):
    def add(sample, *_):  # what is read here has no values
        sample.ids.append(0)
        sample.has_ended = len(sample.ids) == sample.seed

    monkeypatch.setattr(Sample, "add", add)
    folder = hollow_checkpoint(AutoConfig.for_model("llama", **SIZES | {"num_hidden_layers": 2}), tmp_path / "model")
    with placed_model(folder, dtype="bf16", quantization="nf4", devices=1) as model:
        waits = counts.waits
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            results = complete(model, [[5] * 9, [6] * 4], [[1, 2, 9], [4, 9]], Sampling(6, temperature=0.7), Stops())
        assert counts.waits == waits
    assert [[len(each.ids) for each in own] for own in results] == [[1, 2, 6], [4, 6]]
    ops = {event.name for event in profiler.events() if event.name.startswith("bitsandbytes::")}
    assert ops == {"bitsandbytes::gemm_4bit"}
