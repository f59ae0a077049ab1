"""Tool calls and reasoning, from a tiny target that is trained to write them in Qwen's format."""

import json

import openai
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from blockdraft.target.loading import load_tokenizer
from tests import tiny
from tests.serve.process import serving

pytestmark = pytest.mark.slow

SPECIAL = ["<|im_end|>", "<|im_start|>", "<tool_call>", "</tool_call>", "<think>", "</think>"]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n"
    "{% for tool in tools %}{{ tool.function.name }}{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
BROKEN = 'So.\n<tool_call>\n{"name": add}\n</tool_call>'


def call(n):
    return f'<tool_call>\n{{"name": "add", "arguments": {{"n": {n}}}}}\n</tool_call>'


def user(text):
    return [{"role": "user", "content": text}]


CALLED = {"function": {"name": "add", "arguments": {"n": 1}}}
ROUND = [
    *user("A"),
    {"role": "assistant", "content": "", "tool_calls": [CALLED]},
    {"role": "tool", "content": "7"},
]
LESSONS = [
    (user("A"), {"tools": TOOLS}, call(1)),
    (user("B"), {"tools": TOOLS}, f"<think>\nHm\n</think>\n\nOK\n{call(2)}\n{call(3)}"),
    (user("C"), {"tools": TOOLS}, BROKEN),
    (ROUND, {"tools": TOOLS}, "Is 7."),
    (user("A"), {}, "  Hi\n"),
    (user("A"), {"enable_thinking": True}, "Why\n</think>\n\nYes"),
]


def trained_target(folder):
    tiny.tokenizer(TEMPLATE, SPECIAL).save_pretrained(folder)
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "head_dim": 16, "initializer_range": 0.05}
    model = tiny.model("qwen3", vocab_size=264, eos_token_id=tiny.END, **sizes)
    model.config.save_pretrained(folder)
    tokenizer = load_tokenizer(str(folder))
    rows = []
    labels = []
    for messages, options, answer in LESSONS:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
        ids = tokenizer(answer + SPECIAL[0])["input_ids"]
        rows.append(torch.tensor(prompt["input_ids"] + ids))
        labels.append(torch.tensor([-100] * len(prompt["input_ids"]) + ids))
    rows = pad_sequence(rows, batch_first=True)
    labels = pad_sequence(labels, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), 6e-3, betas=(0.9, 0.95))
    for _ in range(1000):
        output = model(rows, labels=labels)
        probabilities = output.logits[:, :-1].softmax(-1).gather(-1, rows[:, 1:, None])[..., 0]
        if (probabilities[labels[:, 1:] >= 0] > 0.55).all():
            model.save_pretrained(folder)
            return folder
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError("the target has not learned its lessons")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with serving(
        "--target", trained_target(tmp_path_factory.mktemp("qwen")), "--tree-nodes", 8
    ) as served:
        yield served


@pytest.fixture(params=["whole", "streamed"])
def ask(qwen, request):
    def choice(messages, **options):
        options = {"model": qwen.model, "temperature": 0, "max_tokens": 150} | options
        if request.param == "whole":
            return qwen.client.chat.completions.create(messages=messages, **options).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()  # the client's own joining
        for chunk in qwen.client.chat.completions.create(messages=messages, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    return choice


def calls_of(choice):
    functions = [each.function for each in choice.message.tool_calls or ()]
    return [(each.name, json.loads(each.arguments)) for each in functions]


def test_a_call_is_made_and_its_result_is_read(ask):
    first = ask(user("A"), tools=TOOLS)
    assert first.finish_reason == "tool_calls"
    assert not first.message.content
    assert calls_of(first) == [("add", {"n": 1})]
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "7"}
    second = ask([*user("A"), first.message, result], tools=TOOLS)
    assert (second.message.content, second.finish_reason) == ("Is 7.", "stop")


def test_reasoning_text_and_two_calls_come_apart(ask):
    choice = ask(user("B"), tools=TOOLS)
    assert choice.message.reasoning_content == "Hm"
    assert choice.message.content == "OK"
    assert calls_of(choice) == [("add", {"n": 2}), ("add", {"n": 3})]
    assert len({each.id for each in choice.message.tool_calls}) == 2


def test_without_parallel_calls_a_reply_ends_with_its_first(ask):
    for limit in (150, 70):  # the latter cuts the second call
        choice = ask(user("B"), tools=TOOLS, parallel_tool_calls=False, max_tokens=limit)
        assert (choice.message.content, choice.finish_reason) == ("OK", "tool_calls")
        assert calls_of(choice) == [("add", {"n": 2})]


def test_a_call_that_is_broken_or_cut_stays_text(ask):
    broken = ask(user("C"), tools=TOOLS)
    assert (broken.message.content, broken.finish_reason, calls_of(broken)) == (BROKEN, "stop", [])
    cut = ask(user("A"), tools=TOOLS, max_tokens=9)
    assert (cut.message.content, cut.finish_reason) == ('<tool_call>\n{"name"', "length")
    stopped = ask(user("A"), tools=TOOLS, stop='"add')
    assert stopped.message.content == '<tool_call>\n{"name": '


def test_tool_choice_none_hides_the_tools_and_plain_text_keeps_its_spaces(ask):
    assert ask(user("A"), tools=TOOLS, tool_choice="none").message.content == "  Hi\n"


@pytest.mark.parametrize(
    "switch", [{"reasoning_effort": "high"}, {"chat_template_kwargs": {"enable_thinking": True}}]
)
def test_a_template_can_open_the_reasoning(ask, switch):
    message = ask(user("A"), extra_body=switch).message
    assert (message.reasoning_content, message.content) == ("Why", "Yes")


def test_a_right_prediction_is_mostly_accepted_and_saves_passes(qwen):
    def answer(**options):
        before = qwen.metric("spec_decode_num_drafts_total")
        reply = qwen.client.chat.completions.create(
            model=qwen.model, messages=user("C"), tools=TOOLS, temperature=0, **options
        )
        assert reply.choices[0].message.content == BROKEN
        passes = qwen.metric("spec_decode_num_drafts_total") - before
        return reply.usage.completion_tokens_details, passes

    _, plain_passes = answer()
    counts, passes = answer(prediction={"type": "content", "content": BROKEN})
    assert counts.accepted_prediction_tokens > counts.rejected_prediction_tokens
    assert passes < plain_passes / 2


def test_what_needs_constrained_decoding_is_refused(ask):
    strict = [{"type": "function", "function": {"name": "add", "strict": True}}]
    for options, param in (
        ({"tools": strict}, "tools[0].function.strict"),
        ({"tools": TOOLS, "tool_choice": TOOLS[0]}, "tool_choice"),
    ):
        with pytest.raises(openai.BadRequestError) as refused:
            ask(user("A"), **options)
        assert refused.value.param == param
