"""Check loratune's labels on every real chat template in the trl package, and print the table.

python scripts/check_templates.py [--all]

The oracle shares no code with loratune. Contexts come from transformers' apply_chat_template, and end tokens from
the table below. Labels are right when there is one trained span for each assistant turn, and each span
  - follows exactly the tokens that inference would give the model for that turn;
  - holds that turn's text and calls once, and no text of any other turn;
  - ends with the family's end token, and holds no other;
  - is otherwise what the template writes for the turn, with no turn header and no reasoning block left open.
"""

import argparse
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from loratune.config import make_config
from loratune.data import prepare
from loratune.errors import InputError

# File name prefix: family, the tokenizer's eos_token, the end of a reply, and the end of a tool call if that differs.
FAMILIES = {
    "cohere": ("Cohere", "<|END_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>"),
    "deepseek": ("DeepSeek", "<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "gemma4_v2": ("Gemma 4", "<eos>", "<turn|>"),
    "gemma4_v6": ("Gemma 4", "<eos>", "<turn|>"),
    "gemma4": ("Gemma 4", "<eos>", "<turn|>", "<|tool_response>"),
    "diffusion_gemma": ("Gemma 4", "<eos>", "<turn|>", "<|tool_response>"),
    "gemma": ("Gemma 1 to 3", "<eos>", "<end_of_turn>"),
    "glm": ("GLM", "<|endoftext|>", "<|user|>", "<|observation|>"),
    "gptoss": ("gpt-oss", "<|return|>", "<|return|>", "<|call|>"),
    "idefics": ("Idefics, SmolVLM", "<|end_of_text|>", "<end_of_utterance>"),
    "smolvlm": ("Idefics, SmolVLM", "<end_of_utterance>", "<end_of_utterance>"),
    "inkling": ("Inkling", "</s>", "<|content_model_end_sampling|>"),
    "laguna": ("Laguna", "</s>", "</assistant>"),
    "lfm2": ("LFM2", "<|im_end|>", "<|im_end|>"),
    "llama3": ("Llama 3", "<|eot_id|>", "<|eot_id|>"),
    "llava": ("LLaVA-NeXT", "</s>", "</s>"),
    "mistral": ("Mistral", "</s>", "</s>"),
    "muse": ("Muse", "</s>", "<|eot|>"),
    "nemotron": ("Nemotron", "<|im_end|>", "<|im_end|>"),
    "olmo": ("OLMo 3", "<|endoftext|>", "<|endoftext|>"),
    "phi3": ("Phi-3", "<|endoftext|>", "<|end|>"),
    "phi4_mini": ("Phi-4", "<|endoftext|>", "<|end|>"),
    "phi4": ("Phi-4", "<|im_end|>", "<|im_end|>"),
    "qwen2": ("Qwen 2, 2.5", "<|im_end|>", "<|im_end|>"),
    "qwen3": ("Qwen 3", "<|im_end|>", "<|im_end|>"),
    "smollm2": ("SmolLM2", "<|im_end|>", "<|im_end|>"),
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name."}},
                "required": ["city"],
            },
        },
    }
]


def say(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


CALL = {"id": "abc123XYZ", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Lisbon"}'}}
ONE = [say("user", "Name a fruit."), say("assistant", "A quince, perhaps.")]
TWO = [say("user", "And a tree?"), say("assistant", "The alder."), say("user", "Last one?"), say("assistant", "Yew!")]
CHATS = {
    "single-turn": ONE,
    "multi-turn": ONE + TWO,
    "system": [say("system", "Keep it brief."), *ONE, *TWO[:2]],
    "tools": [
        say("user", "Do I need a coat?"),
        say("assistant", "", tool_calls=[CALL]),
        say("tool", "Dry and 24 degrees", tool_call_id="abc123XYZ", name="get_weather"),
        say("assistant", "Leave it at home."),
        *TWO[:2],
    ],
    "reasoning": [
        ONE[0],
        ONE[1] | {"reasoning_content": "Something autumnal."},
        TWO[0],
        TWO[1] | {"reasoning_content": "One by a river."},
    ],
}
HEADER = re.compile(
    r"im_start|start_header|start_of_turn|<\|turn>|INST\]|<.(User|Assistant|assistant).>|_TURN_TOKEN|Assistant:"
)


def templates() -> dict[str, Path]:
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    return {path.stem: path for path in sorted(folder.glob("*.jinja")) if "_training" not in path.stem}


def family(name: str) -> tuple[str, ...] | None:
    return next((facts for prefix, facts in FAMILIES.items() if name.startswith(prefix)), None)


def tokenizer_for(name: str) -> PreTrainedTokenizerFast:
    """Bytes, a few merges that can span a turn's border, and the template's markers as tokens."""
    source = templates()[name].read_text()
    merges = [("Ċ", "Ċ"), ("Ġ", "A"), ("Ġ", "T"), ("Ċ", "A")]
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    markers = sorted(set(re.findall(r"<[^<>\s{}'\"]+>|\[/?[A-Z_]+\]", source)))
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=family(name)[1], chat_template=source
    )


def renderings(tokenizer: Any, messages: list[dict], tools: Any, prompt: bool) -> Iterator[str]:
    """Templates differ in whether they take content as parts, and arguments as JSON text."""
    for parts, objects in product((False, True), (True, False)):
        chat = json.loads(json.dumps(messages))
        for message in chat:
            if "reasoning_content" in message:  # gpt-oss's name for it, which only newer transformers fills in
                message["thinking"] = message["reasoning_content"]
            if parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", []) if objects else []:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        with suppress(Exception):
            text = tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=prompt, tokenize=False)
            if not re.search(r"\\\"city|\{'city': 'L|'type': 'text'", text):
                yield text


def spans(examples: Any) -> Iterator[tuple[list[int], list[int]]]:
    for index in range(len(examples)):
        ids, labels = (values.tolist() for values in examples[index])
        for trained, group in groupby(range(len(ids)), key=lambda position: labels[position] != -100):
            positions = list(group)
            if trained:
                assert all(ids[position] == labels[position] for position in positions)
                yield ids[: positions[0]], ids[positions[0] : positions[-1] + 1]


def fault(name: str, tokenizer: Any, messages: list[dict], tools: Any, examples: Any) -> str | None:
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    found, ends, warned = list(spans(examples)), family(name)[2:], " ".join(examples.warnings)
    if len(found) != len(replies):
        return f"{len(found)} spans for {len(replies)} replies"
    for index, (before, span) in zip(replies, found, strict=True):
        context, text, turn = tokenizer.decode(before), tokenizer.decode(span), messages[index]
        prompts = renderings(tokenizer, messages[:index], tools, prompt=True)
        if not any(before == tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts):
            return f"not the context of inference: {context!r}"
        for position, message in enumerate(messages):
            own = message["content"] or "Lisbon"
            if text.count(own) != (position == index):
                return f"{own!r} is {text.count(own)} times in {text!r}"
            is_new = position < index and not any(position <= other < index for other in replies)
            if is_new and own not in context and not (message["role"] == "system" and "system turn" in warned):
                return f"{own!r} is dropped in silence"
        if turn.get("reasoning_content", "") not in text and "reasoning" not in warned:
            return "the reasoning is dropped in silence"
        end = ends[-1] if "tool_calls" in turn else ends[0]
        if not text.endswith(end) or sum(map(text.count, set(ends))) != 1:
            return f"{text!r} does not end once in {end}"
        body = text.removesuffix(end)
        if context.rstrip().endswith("<think>") or "<think>" in body:
            if body.count("</think>") != 1:
                return f"the reasoning block of {text!r} is not closed once"
            body = body.partition("</think>")[2].lstrip()
        elif "</think>" in body:
            return f"{text!r} closes a block that is not open"
        wholes = renderings(tokenizer, messages[: index + 1], tools, prompt=False)
        if HEADER.search(body) or not any(body in whole for whole in wholes):
            return f"{text!r} is not the template's turn"
    return None


def check(name: str, tokenizer: Any, kind: str) -> tuple[str, str]:
    """right, refused or wrong, and why."""
    messages, tools = CHATS[kind], TOOLS if kind == "tools" else None
    config = make_config({"model": name, "dataset": [{"messages": messages, "tools": tools}]})
    try:
        examples, _ = prepare(config, tokenizer, vocab_size=len(tokenizer), max_length=100_000)
    except InputError as error:
        return "refused", str(error)
    problem = fault(name, tokenizer, messages, tools, examples)
    return ("wrong", problem) if problem else ("right", " ".join(examples.warnings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--all", action="store_true", help="also print each refusal and warning")
    options = parser.parse_args()
    table: dict[str, Counter] = {}
    for name in templates():
        if family(name) is None:
            print(f"{name}: not checked, since FAMILIES lacks its end token")
            continue
        tokenizer = tokenizer_for(name)
        counts = table.setdefault(family(name)[0], Counter())
        counts["templates"] += 1
        for kind in CHATS:
            verdict, reason = check(name, tokenizer, kind)
            counts[kind, verdict] += 1
            if verdict == "wrong" or (options.all and reason):
                print(f"{name}, {kind}: {verdict}: {reason}")
    table["All"] = sum(table.values(), Counter())
    print(f"| Family | Templates | {' | '.join(CHATS)} |\n|{'---|' * (2 + len(CHATS))}")
    for title, counts in table.items():
        cells = [
            ", ".join(
                f"{counts[kind, verdict]} {verdict}"
                for verdict in ("right", "refused", "wrong")
                if counts[kind, verdict]
            )
            for kind in CHATS
        ]
        print(f"| {title} | {counts['templates']} | {' | '.join(cells)} |")
    raise SystemExit(any(table["All"][kind, "wrong"] for kind in CHATS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LORATUNE_CACHE"] = cache
        main()
