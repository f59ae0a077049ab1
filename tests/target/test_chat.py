from contextlib import suppress

import pytest

from blockdraft.data.encoding import encode_logged
from blockdraft.errors import InputError
from blockdraft.sources.example import Conversation
from blockdraft.target.chat import Chat, Refused, TooLong
from tests import tiny

# Like Qwen3's: only the last answer gets a thinking block, and an empty one if it has none.
THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"
)


def samples_of(chat, *turns, cut=False, max_length=500):
    conversation = Conversation(tiny.chat(*turns)["messages"], "here", "group", cut=cut)
    return [encode_logged(each, chat, max_length, {tiny.END}) for each in conversation.examples()]


@pytest.mark.parametrize("thinking", [True, False])
def test_each_answer_follows_its_serving_prompt_with_the_markers_that_the_prompt_lacks(thinking):
    tokenizer, turns = tiny.tokenizer(THINKING), ("One?", "Uno", "Two?", "Dos")
    samples = samples_of(Chat(tokenizer, None, {"enable_thinking": thinking}), *turns)
    for sample, turn in zip(samples, (1, 3), strict=True):
        served = tokenizer.apply_chat_template(
            tiny.chat(*turns[:turn])["messages"],
            add_generation_prompt=True,
            enable_thinking=thinking,
        )
        assert sample.prompt == served["input_ids"]
        block = "<think></think>" if thinking else ""
        assert tokenizer.decode(sample.ids[sample.start :]) == f"{block}{turns[turn]}<|end|>"


@pytest.mark.parametrize("chat", [Chat(tiny.tokenizer(None)), Chat(tiny.tokenizer(), "none")])
def test_without_a_template_the_prompt_is_raw_text(chat):
    (sample,) = samples_of(chat, "def f(", "x):")
    assert chat.tokenizer.decode(sample.ids) == "def f(x):<|end|>"
    assert sample.start == len("def f(")


@pytest.mark.parametrize("limits", [{"cut": True}, {"max_length": 26}])
def test_an_answer_that_was_cut_short_gets_no_end_token(limits):
    (sample,) = samples_of(Chat(tiny.tokenizer()), "Hi", "Hello there", **limits)
    assert sample.cut
    assert tiny.END not in sample.ids[sample.start :]


def test_a_broken_template_is_an_error_and_not_a_skipped_row():
    with pytest.raises(InputError, match="Line 2 of the chat template") as caught:
        samples_of(Chat(tiny.tokenizer(), "\n{% for %}"), "Hi")
    assert not isinstance(caught.value, Refused)


CALL = {"type": "function", "function": {"name": "ls", "arguments": {"path": "/"}}}
WITH_CALLS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.THOUGHT }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ ARGUMENTS }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def answer_under(template, **answer):
    messages = [{"role": "developer", "content": "Be brief"}, *tiny.chat("Hi", "")["messages"]]
    messages[-1] |= answer
    (example,) = Conversation(messages, "", "").examples()
    sample = encode_logged(example, chat := Chat(tiny.tokenizer(template)), 500, {tiny.END})
    assert chat.tokenizer.decode(sample.prompt).startswith("<|start|>system\nBe brief")
    return chat.tokenizer.decode(sample.ids[sample.start :])


@pytest.mark.parametrize("thought", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("arguments", ["c.function.arguments|tojson", "'' + c.function.arguments"])
def test_reasoning_and_calls_train_however_a_template_reads_them(thought, arguments):
    template = WITH_CALLS.replace("THOUGHT", thought).replace("ARGUMENTS", arguments)
    trained = answer_under(template, reasoning_content="Hm. ", tool_calls=[CALL])
    assert trained == 'Hm. {"path": "/"}<|end|>'


def test_a_call_that_the_template_leaves_out_is_skipped_and_not_trained_as_silence():
    with pytest.raises(Refused, match="leaves out its tool calls"):
        answer_under(tiny.TEMPLATE, tool_calls=[CALL])


def test_a_requests_own_variables_override_ours():
    chat, turns = Chat(tiny.tokenizer(THINKING), None, {"enable_thinking": True}), tiny.chat("Hi")
    own = Conversation(turns["messages"], "", "", variables={"enable_thinking": False})
    sample = encode_logged(own.examples()[0], chat, 500, {tiny.END})
    assert chat.tokenizer.decode(sample.prompt).endswith("</think>")


def test_no_limit_leaves_a_sample_without_an_answer_to_train_on():
    chat, kept = Chat(tiny.tokenizer()), []
    for limit in range(2, 40):
        with suppress(TooLong):
            kept += samples_of(chat, "Hi", "Hello", max_length=limit)
    assert {len(sample.ids) - sample.start for sample in kept} == {2, 3, 4, 5, 6}
    assert len({tuple(sample.prompt) for sample in kept}) == 1


def test_a_prompt_far_past_the_limit_is_refused_by_its_characters():
    with pytest.raises(TooLong, match=r"10,000,0.. characters"):
        Chat(tiny.tokenizer()).prompt_ids(tiny.chat("a" * 10**7)["messages"], limit=4096)
