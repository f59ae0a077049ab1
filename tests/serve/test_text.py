"""Bodies to token ids, and tokens to the parts of a reply, with no engine between."""

import json
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from blockdraft.serve.parameters import has_more_values
from blockdraft.serve.parsing import AnswerFormat
from blockdraft.serve.prompts import ServedModel
from blockdraft.serve.replies import Reply
from blockdraft.serve.scheduler import Generation, Progress
from blockdraft.target.chat import Chat
from tests import tiny
from tests.serve.test_tools import SPECIAL, TEMPLATE, TOOLS, call, user

GEMMA = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
# For each family, its special tokens and a call of add(n=1).
FAMILIES = {
    "qwen2": (SPECIAL[:2], call(1)),
    "qwen3": (SPECIAL, call(1)),
    "qwen3_5": (
        SPECIAL,
        "<tool_call>\n<function=add>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
    ),
    "gemma4": (SPECIAL[:2] + GEMMA, "<|tool_call>call:add{n:1}<tool_call|>"),
}


def served(chat, family="llama"):
    known = AnswerFormat.of(chat, SimpleNamespace(model_type=family))
    return ServedModel("tiny", chat, known, frozenset([tiny.END]), 300, 4096, None, 8)


@cache
def model_of(family):
    return served(Chat(tiny.tokenizer(TEMPLATE, FAMILIES[family][0])), family)


def reply_to(model, prepared, tokens, stride):
    """The choice, for tokens that come `stride` at a time."""
    generation = Generation(prepared.requests[0], lambda: None, 0, tokens)
    reply = Reply(model, prepared, [generation])
    for count in range(1, len(tokens), stride):
        generation.progress = Progress(count)
        reply.read()
    has_ended = tokens[-1] == tiny.END or prepared.stops(tokens)
    generation.progress = Progress(len(tokens), "stop" if has_ended else "length")
    reply.read()
    return reply.whole()["choices"][0]


def parsed(family, text, stride=1, **fields):
    """The content, the reasoning and the calls."""
    model = model_of(family)
    body = {"messages": user("Hi"), "tools": TOOLS} | fields
    prepared = model.prepare_chat(json.dumps(body).encode())
    tokens = model.chat.encode(text)
    count = next((n for n in range(1, len(tokens)) if prepared.stops(tokens[:n])), len(tokens))
    message = reply_to(model, prepared, tokens[:count], stride)["message"]
    functions = [each["function"] for each in message.get("tool_calls", ())]
    calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
    return message["content"], message.get("reasoning_content"), calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_read_when_whole_and_is_text_wherever_it_is_cut(family):
    text = "So" + FAMILIES[family][1]
    assert parsed(family, f"{text}<|im_end|>") == ("So", None, [("add", {"n": 1})])
    tokenizer = model_of(family).chat.tokenizer
    tokens = model_of(family).chat.encode(text)
    for count in range(1, len(tokens)):
        cut = tokenizer.decode(tokens[:count])
        assert parsed(family, cut) == parsed(family, f"{cut}<|im_end|>") == (cut, None, [])


@pytest.mark.parametrize(
    "inner", ["", "[1]", '{"name": 1}', '{"name": "a", "arguments": {"n": NaN}}', "[" * 2000]
)
def test_what_is_no_call_is_text_and_a_later_call_is_still_read(inner):
    text = f"<tool_call>{inner}</tool_call>"
    assert parsed("qwen3", text + call(2), 50) == (text, None, [("add", {"n": 2})])


@pytest.mark.parametrize("special", ["<|im_start|>", "<tool_call>"])
@pytest.mark.parametrize("stride", [1, 100])
def test_a_stop_string_may_be_a_special_token(special, stride):
    assert parsed("qwen3", f"One{special}two", stride, stop=["x", special]) == ("One", None, [])


def test_without_tools_a_call_is_text():
    assert parsed("qwen2", call(1), tools=None) == (call(1), None, [])


def test_a_tokenizers_own_template_counts_and_its_end_token_may_close_a_call():
    tokenizer = tiny.tokenizer(TEMPLATE, SPECIAL)
    field = {"open": "CALL", "close": SPECIAL[0], "content": "json"}
    field["transform"] = {"type": "function", "function": "{content}"}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": field}}
    model = served(Chat(tokenizer))
    prepared = model.prepare_chat(json.dumps({"messages": user("Hi"), "tools": TOOLS}).encode())
    choice = reply_to(model, prepared, model.chat.encode('CALL{"name": "add"}<|im_end|>'), 1)
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "add", "arguments": "{}"}


PIECES = *SPECIAL[1:], call(1), "\n", " ", "a", "ab", "é", "<", "{", "<|endoftext|>"


@settings(max_examples=150)
@given(
    family=st.sampled_from(["qwen2", "qwen3"]),
    pieces=st.lists(st.sampled_from(PIECES), min_size=1, max_size=10),
    stop=st.sampled_from([None, "aé", "\n{", "b a"]),
    stride=st.integers(1, 5),
)
def test_the_parts_do_not_depend_on_when_tokens_come(family, pieces, stop, stride):
    text = "".join(pieces)
    assert parsed(family, text, stride, stop=stop) == parsed(family, text, 10**6, stop=stop)


TEXTS = st.text('a,[{"\\')


def count_values(value):
    items = list(value.values()) if isinstance(value, dict) else value
    return sum(1 + count_values(item) for item in items) if isinstance(items, list) else 0


@given(
    st.recursive(
        TEXTS | st.integers(),
        lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
    )
)
def test_values_are_counted_without_parsing_whatever_their_strings_hold(value):
    body = json.dumps([value]).encode()
    count = count_values([value])
    assert has_more_values(body, count - 1)
    assert not has_more_values(body, count)


def test_a_completion_keeps_the_space_that_sentencepiece_drops():
    core = Tokenizer(WordLevel({"▁one": 0, "▁two": 1, "s": 2, "?": 3}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Metaspace()
    model = served(Chat(PreTrainedTokenizerFast(tokenizer_object=core)))
    prepared = model.prepare_completion(b'{"prompt": "one"}')
    assert reply_to(model, prepared, [1, 2, 0], 1)["text"] == " twos one"
    assert reply_to(model, prepared, [2, 1], 1)["text"] == "s two"


def test_a_request_has_the_ids_that_its_log_has_in_training(cli, tmp_path):
    function = {"name": "add", "arguments": '{"n":1}'}
    body = {
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief"}]},
            *user("Add"),
            {"role": "assistant", "content": None, "tool_calls": [{"function": function}]},
            {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "7"}]},
        ],
        "tools": TOOLS,
        "reasoning_effort": "low",
    }
    target = tiny.save_target(tmp_path / "target", vocab_size=264)
    model_of("qwen3").chat.tokenizer.save_pretrained(target)
    log = tiny.write_jsonl(tmp_path / "log.jsonl", [body, tiny.chat("Other")])
    cli(
        "prepare", "--target", target, "--data", log, "--max-new-tokens", 4, "--out", tmp_path / "r"
    )
    samples = [*tiny.stored_samples(tmp_path / "r"), *tiny.stored_samples(tmp_path / "r", True)]
    (request,) = model_of("qwen3").prepare_chat(json.dumps(body).encode()).requests
    assert request.prompt in [sample.prompt for sample in samples]
