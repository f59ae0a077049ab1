import pytest

from blockdraft.data.encoding import encode_logged
from blockdraft.data.example import Conversation
from blockdraft.errors import InputError
from blockdraft.model.chat import Chat, Refused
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
def test_each_answer_follows_its_serving_prompt_and_filler_is_not_trained(thinking):
    tokenizer, turns = tiny.tokenizer(THINKING), ("One?", "Uno", "Two?", "Dos")
    samples = samples_of(Chat(tokenizer, None, {"enable_thinking": thinking}), *turns)
    for sample, turn in zip(samples, (1, 3), strict=True):
        served = tokenizer.apply_chat_template(
            tiny.chat(*turns[:turn])["messages"],
            add_generation_prompt=True,
            enable_thinking=thinking,
        )
        assert sample.prompt == served["input_ids"]
        assert tokenizer.decode(sample.ids[sample.start :]) == f"{turns[turn]}<|end|>"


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
