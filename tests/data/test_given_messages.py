"""The Python API takes the messages and tools that the readers of logs take."""

import json

import pytest

from blockdraft import InputError, Speculator
from blockdraft.data.given_messages import message_ids
from blockdraft.target.chat import Chat
from tests import tiny

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ m.plan }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>"
    "{% endfor %}<|start|>assistant\n"
)
# It reads content parts, and arguments that are text.
LENIENT = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content or [] %}{{ part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}{% set given = call.function.arguments %}"
    "{{ given if given is string else given | tojson }}{% endfor %}{% endfor %}"
)
SCHEMA = {"type": "object"}
FUNCTION = {"name": "add", "description": "Adds", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
QUESTION = {"role": "user", "content": "Sum?"}
RESULT = {"role": "tool", "content": "3", "tool_call_id": "c"}


def calling(content, arguments):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def parts(*texts):
    return {"role": "user", "content": [{"type": "text", "text": text} for text in texts]}


def transformers_ids(messages, template=TEMPLATE, tools=None):
    tokenizer = tiny.tokenizer(template)
    return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def speculator(target_folder):
    return Speculator.from_pretrained(None, target_folder, chat_template=TEMPLATE)


ARGUMENTS = {"a": 1}
USE = {"type": "tool_use", "id": "c", "name": "add", "input": ARGUMENTS}
USED = {"type": "tool_result", "tool_use_id": "c", "content": "3"}
SPELLINGS = {
    "null content": ([parts("Sum?"), calling(None, json.dumps(ARGUMENTS)), RESULT], TOOL),
    "arguments as text": ([QUESTION, calling("", json.dumps(ARGUMENTS)), RESULT], TOOL),
    "anthropic": (
        [QUESTION, {"role": "assistant", "content": [USE]}, {"role": "user", "content": [USED]}],
        {"name": "add", "description": "Adds", "input_schema": SCHEMA},
    ),
    "responses": (
        [
            {"role": "user", "content": [{"type": "input_text", "text": "Sum?"}]},
            {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a": 1}'},
            {"type": "function_call_output", "call_id": "c", "output": "3"},
        ],
        {"type": "function", **FUNCTION},
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_round_of_tools_is_one_prompt_in_every_spelling(spelling, speculator):
    messages, tool = SPELLINGS[spelling]
    untouched = json.dumps([messages, tool])
    ids = transformers_ids([QUESTION, calling("", ARGUMENTS), RESULT], tools=[TOOL])
    (expected,) = speculator.generate([ids], 4)
    assert speculator.generate([messages], 4, tools=[tool]) == [expected]
    assert "".join(speculator.stream(messages, 4, tools=[tool])) == expected.text
    assert json.dumps([messages, tool]) == untouched


@pytest.mark.parametrize(
    ("messages", "template"),
    [
        ([QUESTION | {"plan": "A key of this template's own"}], TEMPLATE),
        ([QUESTION, {"role": "observation", "content": "3"}], TEMPLATE),
        ([QUESTION, calling(None, ARGUMENTS), {"role": "ipython", "content": "3"}], LENIENT),
        ([parts("One", "two"), calling(None, '{"a":1}'), RESULT], LENIENT),
    ],
)
def test_messages_that_suit_the_template_give_the_ids_that_transformers_gives(messages, template):
    chat = Chat(tiny.tokenizer(template))
    assert message_ids(chat, messages, None, 512) == transformers_ids(messages, template)


def test_a_part_that_is_not_text_is_refused_and_not_printed(speculator):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    with pytest.raises(InputError, match=r"prompt 2: .*not text"):
        speculator.generate(["Hi", [{"role": "user", "content": [image]}]])
