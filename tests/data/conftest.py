import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from loratune.config import make_config
from loratune.data import prepare

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def byte_tokenizer(template=CHATML):
    """One token a byte, so that any text can be decoded again."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<|im_end|>", chat_template=template
    )


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


def both(tokenizer, dataset, max_length=2048, **keys):
    config = make_config({"model": "model", "dataset": dataset, **keys})
    return prepare(config, tokenizer, vocab_size=len(tokenizer) if tokenizer else 100, max_length=max_length)


def texts(tokenizer, examples):
    return [tokenizer.decode(examples[index].input_ids) for index in range(len(examples))]


def trained(tokenizer, examples):
    return [tokenizer.decode(labels[labels != -100]) for _, labels in map(examples.__getitem__, range(len(examples)))]


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="session")
def load(tokenizer):
    return lambda dataset, **keys: both(tokenizer, dataset, **keys)[0]
