"""Token ids in, token ids out, against plain transformers + PEFT."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from sweep_models import save_peft_adapter, save_tiny, streaming

from loratune.errors import InputError, RunError
from loratune.generate import loops, waves
from loratune.generate.completions import complete
from loratune.generate.sampling import Sampling
from loratune.generate.stops import Stops
from loratune.kernels.logprobs import token_logprobs
from loratune.kernels.matrices.matrix import Matrix
from loratune.model import network
from loratune.model.decoding import attention_cache
from loratune.model.decoding.cache_size import cache_bytes
from loratune.model.decoding.decoder import Decoder
from loratune.model.network import Network
from tests.generate.models import placed_model
from tests.reference import plain_model, token_rows

START = [7, 8, 9, 10, 11]
PROMPTS = [row["input_ids"] for row in token_rows([9, 1, 21, 2], vocab=190)]
PROMPTS += [START + PROMPTS[2], START + PROMPTS[2][::-1]]
SEEDS = [[1, 2, 3], [4], [5, 6], [7], [8, 9], [10]]
STOPS = Stops(range(3, 190, 9))  # so that replies end at very different lengths
ONE_OF_EACH = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def peft_model(model, adapter):
    return PeftModel.from_pretrained(plain_model(model), adapter)


def peft_greedy(plain, prompt, new_tokens, **options):
    ids = torch.tensor([prompt])
    options |= {"max_new_tokens": new_tokens, "eos_token_id": list(STOPS.ids), "pad_token_id": 0, "do_sample": False}
    return plain.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def ids_of(results):
    return [[each.ids for each in own] for own in results]


@pytest.fixture(scope="module")
def llama(tiny):
    with placed_model(tiny.model, adapter=tiny.adapter) as model:
        yield model


@pytest.fixture
def steps(monkeypatch):
    """How many rows each step of the decoder had."""
    seen = []
    decode = Network.decode

    def spy(self, tokens, positions):
        seen.append(len(tokens))
        return decode(self, tokens, positions)

    monkeypatch.setattr(Network, "decode", spy)
    return seen


@pytest.mark.parametrize(
    ("kind", "changes", "is_batched"),
    [
        ("gemma2", {}, True),  # a window and a soft cap
        ("gpt_oss", {}, True),  # a window, sinks and experts
        ("qwen3_5_text", ONE_OF_EACH, True),
        ("granitemoehybrid", ONE_OF_EACH, True),
        ("bloom", {}, False),
    ],
)
def test_greedy_replies_equal_transformers(kind, changes, is_batched, tmp_path, monkeypatch, steps):
    monkeypatch.setattr(attention_cache, "_FIRST_CAPACITY", 3)
    monkeypatch.setattr(loops, "_LEAST_BATCH_TOKENS", 50)
    folder = save_tiny(kind, tmp_path / "model", **changes)
    adapter = save_peft_adapter(tmp_path / "adapter", folder)
    plain = peft_model(folder, adapter)
    expected = [[peft_greedy(plain, prompt, 14)] * len(own) for prompt, own in zip(PROMPTS, SEEDS, strict=True)]
    with placed_model(folder, adapter=adapter, micro_batch_tokens=50, max_length=50) as model:
        steps.clear()
        assert ids_of(complete(model, PROMPTS, SEEDS, Sampling(14), STOPS)) == expected
    assert max(steps, default=0) == (10 if is_batched else 0)
    assert len({len(own[0]) for own in expected}) > 1


def test_the_repetition_penalty_is_that_of_transformers(tiny, llama):
    plain = peft_model(tiny.model, tiny.adapter)
    expected = [[peft_greedy(plain, prompt, 20, repetition_penalty=3.0)] for prompt in PROMPTS]
    ours = complete(llama, PROMPTS, [[0]] * 6, Sampling(20, repetition_penalty=3.0), STOPS)
    assert ids_of(ours) == expected != ids_of(complete(llama, PROMPTS, [[0]] * 6, Sampling(20), STOPS))


def test_a_sample_depends_on_its_seed_alone_and_a_finished_one_costs_nothing(llama, steps):
    sampling = Sampling(70, temperature=1.0)
    together = complete(llama, PROMPTS, SEEDS, sampling, STOPS)
    assert sum(steps) == sum(len(each.ids) for own in together for each in own)
    assert len({tuple(each.ids) for each in together[0]}) == 3
    assert all(each.is_cut == (each.ids[-1] not in STOPS.ids) for own in together for each in own)
    for prompt, seeds, own in zip(PROMPTS, SEEDS, together, strict=True):
        assert complete(llama, [prompt], [seeds[-1:]], sampling, STOPS) == [own[-1:]]


def test_transformers_generate_draws_the_same_samples(llama, monkeypatch, steps):
    sampling = Sampling(9, temperature=0.8, top_k=50, top_p=0.9, repetition_penalty=1.2)
    ours = complete(llama, PROMPTS, SEEDS, sampling, STOPS)
    spec = llama.network.spec
    monkeypatch.setattr(llama.network, "spec", replace(spec, shortcuts=replace(spec.shortcuts, decoding=False)))
    steps.clear()
    assert complete(llama, PROMPTS, SEEDS, sampling, STOPS) == ours and not steps


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.4}])
def test_tokens_are_drawn_from_the_models_distribution(tiny, llama, options):
    logits = peft_model(tiny.model, tiny.adapter)(input_ids=torch.tensor(PROMPTS[:1])).logits[0, -1].detach()
    chances, tokens = (logits / 0.3).softmax(-1).sort(descending=True)
    kept = options.get("top_k") or int((chances.cumsum(0) - chances < options.get("top_p", 2)).sum())
    (drawn,) = complete(llama, PROMPTS[:1], [range(2000)], Sampling(1, temperature=0.3, **options), Stops())
    counts = Counter(each.ids[0] for each in drawn)
    assert set(counts) <= set(tokens[:kept].tolist())
    shares = torch.tensor([counts[token] / 2000 for token in tokens[:kept].tolist()])
    assert (shares - chances[:kept] / chances[:kept].sum()).abs().max() < 0.035  # three standard deviations


def test_waves_follow_free_memory_and_shrink_when_memory_runs_out(llama, monkeypatch, steps, said):
    sampling = Sampling(8, temperature=1.0)
    expected = complete(llama, PROMPTS, SEEDS, sampling, STOPS)
    with monkeypatch.context() as patch:
        free = SimpleNamespace(available=cache_bytes(llama.network.spec, 26, 8, 3))
        patch.setattr(waves.psutil, "virtual_memory", lambda: free)
        patch.setattr(waves, "_LEAST_ROOM", 0)
        steps.clear()
        assert complete(llama, PROMPTS, SEEDS, sampling, STOPS) == expected
        assert 1 < max(steps) <= 3

    advance = Decoder.advance

    def short_of_memory(self, tokens):
        if len(tokens) > 4 and len(steps) > 1:
            raise torch.OutOfMemoryError
        advance(self, tokens)

    monkeypatch.setattr(Decoder, "advance", short_of_memory)
    steps.clear()
    assert complete(llama, PROMPTS, SEEDS, sampling, STOPS) == expected
    assert "Out of memory while generating 10 replies at once. Going on with 5." in said.text


def test_samples_share_their_prompts_cache_and_only_last_positions_get_logits(llama, monkeypatch):
    cached_prompts, head_rows = set(), []
    attend, product = attention_cache.cached_attention, Matrix.product
    spec = llama.network.spec

    def attention_spy(q, own, prompts, kind):
        cached_prompts.add(len(prompts.cached.keys) // spec.text_config.num_key_value_heads)
        return attend(q, own, prompts, kind)

    def product_spy(matrix, x, *terms):
        if matrix.rows == spec.vocab_size:
            head_rows.append(len(x))
        return product(matrix, x, *terms)

    def logprobs_spy(x, *rest):
        head_rows.append(len(x))
        return token_logprobs(x, *rest)

    monkeypatch.setattr(attention_cache, "cached_attention", attention_spy)
    monkeypatch.setattr(Matrix, "product", product_spy)
    monkeypatch.setattr(network, "token_logprobs", logprobs_spy)
    complete(llama, PROMPTS, SEEDS, Sampling(3), Stops())
    assert cached_prompts == {len(PROMPTS)}
    assert head_rows == [1, 10, 10, 10]  # a pass over prompts ends in one row that nobody reads


@pytest.mark.parametrize("strategy", ["offload", "device_map"])
def test_a_pass_over_the_layers_serves_every_row_and_a_prompt_is_read_once(tiny, llama, tmp_path, strategy):
    sampling = Sampling(5, temperature=1.0)
    keys = {"strategy": strategy, "offload_dir": tmp_path, "devices": 2 if strategy == "device_map" else 1}
    with streaming(), placed_model(tiny.model, adapter=tiny.adapter, **keys) as model:
        assert model.plan.strategy == strategy
        rows = []
        model.network.layers[1].input_layernorm.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[1]))
        ours = complete(model, PROMPTS, SEEDS, sampling, Stops())
    assert ours == complete(llama, PROMPTS, SEEDS, sampling, Stops())
    assert rows == [sum(len(prompt) - 1 for prompt in PROMPTS) - len(START), *[10] * 5]


def test_limits_of_positions_and_time(llama, monkeypatch):
    monkeypatch.setattr(type(llama.group), "largest", None)  # a rank with its own weights waits for no other
    ((late,),) = complete(llama, PROMPTS[:1], [[0]], Sampling(50), Stops(), seconds=0)
    assert len(late.ids) == 1 and late.is_cut

    spec = llama.network.spec
    monkeypatch.setattr(spec.text_config, "max_position_embeddings", 24)
    monkeypatch.setattr(llama.network, "spec", replace(spec, config=spec.config.replace(max_length=None)))
    ours = complete(llama, PROMPTS[:3], [[0]] * 3, Sampling(18), Stops())
    assert [len(each.ids) for (each,) in ours] == [15, 18, 3]
    with pytest.raises(InputError, match="A prompt has 26 tokens, and the model has 24 positions"):
        complete(llama, PROMPTS, SEEDS, Sampling(), Stops())
    with pytest.raises(InputError, match="A prompt has no tokens"):
        complete(llama, [[]], [[0]], Sampling(), Stops())


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite_are_said(llama, monkeypatch, temperature):
    monkeypatch.setattr(Network, "decode", lambda self, tokens, _: torch.full((len(tokens), 320), torch.nan))
    with pytest.raises(RunError, match="logits are not finite"):
        complete(llama, PROMPTS, SEEDS, Sampling(4, temperature), Stops())
