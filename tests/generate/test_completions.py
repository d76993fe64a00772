"""Token ids in, token ids out."""

from loratune.generate.completions import complete
from loratune.generate.sampling import Sampling
from loratune.generate.stops import Stops
from tests.generate.models import placed_model
from tests.reference import token_rows

PROMPTS = [row["input_ids"] for row in token_rows([9, 1, 21])]


def test_a_sample_depends_on_its_seed_alone(tiny):
    sampling, stops = Sampling(6, temperature=1.0), Stops(range(30))
    with placed_model(tiny.model, adapter=tiny.adapter) as model:
        together = complete(model, PROMPTS, [[1, 2], [3, 4], [5, 6]], sampling, stops)
        (alone,) = complete(model, PROMPTS[2:], [[6]], sampling, stops)
    assert alone == together[2][1:]
    assert len({tuple(each.ids) for own in together for each in own}) == 6
    assert all(each.is_cut == (each.ids[-1] >= 30) for own in together for each in own)
