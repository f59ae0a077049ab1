"""Completions: raw prompts, fill-in-the-middle, and the token that ends each."""

import pytest
from transformers import CodeLlamaTokenizer

from blockdraft.data.encoding import encode_logged
from blockdraft.sources.example import Conversation
from blockdraft.target.chat import Chat, Refused
from blockdraft.target.loading import load_stop_ids
from tests import tiny

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def completed(special, suffix, prompt="f(", ends=("<|end|>", "<|endoftext|>")):
    chat = Chat(tiny.tokenizer(special=[*tiny.SPECIAL, "<|endoftext|>", *special]))
    messages = tiny.chat(prompt, "x")["messages"]
    (example,) = Conversation(messages, "", "", is_completion=True, suffix=suffix).examples()
    stop_ids = chat.tokenizer.convert_tokens_to_ids(list(ends))
    return chat.tokenizer.decode(encode_logged(example, chat, 500, stop_ids).ids)


@pytest.mark.parametrize(
    ("special", "expected"),
    [
        (QWEN, "<|fim_prefix|>f(<|fim_suffix|>)<|fim_middle|>"),
        (
            ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"],
            "<fim_prefix>f(<fim_suffix>)<fim_middle>",
        ),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX])[PREFIX]f("),
        (
            ["<[fim-prefix]>", "<[fim-middle]>", "<[fim-suffix]>"],
            "<[fim-suffix]>)<[fim-prefix]>f(<[fim-middle]>",
        ),
    ],
)
def test_a_gap_is_asked_for_in_the_targets_own_order(special, expected):
    assert completed(special, ")") == expected + "x<|endoftext|>"


def test_an_empty_suffix_is_a_gap_and_no_suffix_is_none():
    assert completed(QWEN, "") == "<|fim_prefix|>f(<|fim_suffix|><|fim_middle|>x<|endoftext|>"
    assert completed(QWEN, None) == completed([], "") == "f(x<|endoftext|>"


def test_a_suffix_is_never_dropped_for_a_target_that_cannot_infill():
    assert not Chat(tiny.tokenizer()).can_infill
    with pytest.raises(Refused, match="fill-in-the-middle"):
        completed([], ")")


def test_a_completion_ends_a_turn_where_its_client_rendered_a_chat():
    assert completed([], None, "Hi<|end|><|start|>").endswith("x<|end|>")
    assert completed([], None, ends=["<|end|>"]) == "f(x<|end|>"


def test_code_llama_has_a_space_before_the_prefix_alone_and_its_own_end(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *"▁f()x"]
    tokenizer = CodeLlamaTokenizer({piece: i for i, piece in enumerate(pieces)}, [])
    tokenizer.save_pretrained(tmp_path)
    stop_ids = load_stop_ids(str(tmp_path), tokenizer)
    chat = Chat(tokenizer).for_completion(")")
    question, answer = tiny.chat("f(", "x")["messages"]
    prompt = chat.prompt_ids([question])
    written = chat.answer_ids([question], None, answer, stop_ids)
    assert tokenizer.convert_ids_to_tokens(written) == ["x", "▁<EOT>"]
    assert tokenizer.eot_id in stop_ids
    expected = ["<s>", "▁<PRE>", "▁", "f", "(", "▁<SUF>", ")", "▁<MID>"]
    assert tokenizer.convert_ids_to_tokens(prompt) == expected
