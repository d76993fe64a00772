"""`stop` and `n`, in Python and on the command line."""

import json

import pytest

from loratune import FineTuner, InputError
from loratune.generate.stops import Stops
from tests.data.conftest import byte_tokenizer
from tests.reference import moved_adapter, tiny_model
from tests.runs.conftest import cli  # noqa: F401

SAMPLED = {"temperature": 1.0, "seed": 3, "max_new_tokens": 60}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replies")
    tokenizer = byte_tokenizer()
    model = tiny_model(folder / "model", num_hidden_layers=1, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    return moved_adapter(folder / "adapter", model)


@pytest.fixture(scope="module")
def tuner(adapter):
    tuner = FineTuner.load(adapter, dtype="fp32")
    yield tuner
    tuner._current.unload()


def some_letters(text):
    """Two that first meet well into the text. Each is a token of its own."""
    pairs = (text[start : start + 2] for start in range(8, len(text) - 1))
    return next(pair for pair in pairs if pair.isascii() and pair.isalnum() and text.index(pair) >= 8)


def test_n_gives_each_prompt_a_list_of_different_replies(tuner, said):
    first, second = tuner.generate(["hi", "hi"], n=3, **SAMPLED)
    assert len({*first, *second}) == 6
    assert tuner.generate("hi", n=2, **SAMPLED) == first[:2]
    assert tuner.generate("hi", n=1, **SAMPLED) == [tuner.generate("hi", **SAMPLED)] == first[:1]
    assert tuner.generate([], n=2, **SAMPLED) == []
    assert "all the same" not in said.text
    assert tuner.generate("hi", n=2, max_new_tokens=3) == [tuner.generate("hi", max_new_tokens=3)] * 2
    assert "At temperature 0 a prompt's 2 replies are all the same" in said.text


def test_a_reply_ends_before_its_first_stop_and_none_of_that_is_streamed(tuner):
    whole = tuner.generate("hi", **SAMPLED)
    stop = some_letters(whole)
    expected = whole.partition(stop)[0].strip()
    pieces = []
    assert tuner.generate("hi", pieces.append, stop=stop, **SAMPLED) == "".join(pieces) == expected
    assert len(pieces) > 1
    assert tuner.generate("hi", stop=["never said", stop], **SAMPLED) == expected

    pieces.clear()
    assert tuner.generate("hi", pieces.append, stop=stop + "never said", **SAMPLED) == "".join(pieces) == whole


def test_a_stop_may_span_tokens_and_split_characters():
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode("a é€ b", add_special_tokens=False)
    stops = Stops.of(tokenizer, ["é€"])
    assert [stops.end(ids[:length]) for length in range(1, 8)] == [False] * 6 + [True]
    assert stops.text(ids) == "a "


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n is 0"),
        ({"n": 2.5}, "n is 2.5"),
        ({"n": 2, "on_text": print}, "streams one reply"),
        ({"stop": ""}, "none of them empty"),
        ({"stop": [13]}, "a string or a list of strings"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"max_new_tokens": None}, "max_new_tokens is None"),
        ({"seed": "one"}, "seed is 'one'"),
    ],
)
def test_bad_options_are_refused(tuner, options, message):
    with pytest.raises(InputError, match=message):
        tuner.generate("hi", **options)


def test_on_the_command_line(cli, adapter, tuner):  # noqa: F811
    stop = some_letters(tuner.generate("hi", **SAMPLED))
    flags = "--temperature", 1, "--seed", 3, "--max-new-tokens", 60, "--stop", "never said", "--stop", stop
    printed = cli("generate", adapter, "hi", "dtype=fp32", *flags, "-n", 2, "--json").out
    assert json.loads(printed) == tuner.generate("hi", n=2, stop=stop, **SAMPLED)
    assert "Give a PROMPT" in cli("generate", adapter, "--n", 2, status=2).err
