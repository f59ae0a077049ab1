"""OpenAI's own client against a real server process."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.serve.process import COMPLETIONS_ARE_OLD

pytestmark = [pytest.mark.slow, COMPLETIONS_ARE_OLD]

TOKENIZER = tiny.tokenizer()
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "look"}}


def ask(server, text="Hello", **options):
    options = {"max_tokens": 24, "temperature": 0} | options
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    return server.client.chat.completions.create(model=server.model, messages=messages, **options)


def complete(server, prompt, **options):
    options = {"temperature": 0} | options
    return server.client.completions.create(model=server.model, prompt=prompt, **options)


def said(reply):
    return reply.choices[0].message.content


def streamed(chunks):
    return "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)


def post(server, path, body):
    """In ASCII, so that NaN and half a surrogate pair get through."""
    headers = {"Content-Type": "application/json"}
    return server.http.post(path, content=json.dumps(body), headers=headers)


@pytest.fixture(scope="module")
def reference(target_folder):
    model = AutoModelForCausalLM.from_pretrained(target_folder)

    def answer(prompt, count):
        tokens = tiny.reference_answer(model, prompt, count)
        return TOKENIZER.decode(tokens, skip_special_tokens=True), tokens

    return answer


def test_the_model_is_listed_and_can_be_looked_up(server):
    (listed,) = server.client.models.list().data
    assert listed.max_model_len == 512
    assert server.client.models.retrieve(listed.id) == listed
    with pytest.raises(openai.NotFoundError) as refused:
        server.client.models.retrieve("other/model")
    assert refused.value.code == "model_not_found"


def test_a_greedy_chat_is_what_transformers_generates(server, reference):
    reasons = set()
    for number in range(8):
        messages = [{"role": "user", "content": f"Count to {number}"}]
        prompt = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        text, tokens = reference(prompt, 6 + 9 * number)
        reply = ask(server, messages, max_tokens=None, max_completion_tokens=6 + 9 * number)
        ChatCompletion.model_validate(reply.to_dict())
        assert said(reply) == text
        assert reply.usage.prompt_tokens == len(prompt)
        assert reply.usage.completion_tokens == len(tokens)
        assert reply.usage.total_tokens == len(prompt) + len(tokens)
        assert reply.choices[0].finish_reason == ("stop" if tokens[-1] == tiny.END else "length")
        reasons.add(reply.choices[0].finish_reason)
    assert reasons == {"stop", "length"}


def test_a_completion_takes_text_or_ids_and_has_16_tokens(server, reference):
    prompts = ["One, two", "Three"]
    ids = TOKENIZER(prompts)["input_ids"]
    expected = [reference(each, 16)[0] for each in ids]
    for given_as in (prompts, ids):
        reply = complete(server, given_as)
        Completion.model_validate(reply.to_dict())
        assert [choice.text for choice in reply.choices] == expected
        assert complete(server, given_as[0]).choices[0].text == expected[0]
    texts = ["", ""]
    for chunk in complete(server, prompts, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_a_stream_holds_the_whole_reply(server):
    options = {"temperature": 1, "seed": 3, "max_tokens": 40}
    whole = ask(server, **options)
    *chunks, last = ask(server, stream=True, stream_options={"include_usage": True}, **options)
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert chunks[0].choices[0].delta.role == "assistant"
    assert streamed(chunks) == said(whole)
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [whole.choices[0].finish_reason]
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert len({chunk.id for chunk in (*chunks, last)}) == 1
    assert all(chunk.usage is None for chunk in ask(server, stream=True))


def test_an_answer_ends_before_its_stop_string(server):
    text = said(ask(server, max_tokens=60))
    stop = next(pair for i in range(5, 50) if (pair := text[i : i + 2]).isascii())
    reply = ask(server, max_tokens=60, stop=["never", stop])
    assert said(reply) == text[: text.index(stop)]
    assert reply.choices[0].finish_reason == "stop"
    assert streamed(ask(server, max_tokens=60, stop=stop, stream=True)) == said(reply)


def test_by_default_it_samples_until_the_context_ends(server):
    def answer():
        return ask(server, "x" * 470, temperature=None, max_tokens=None)

    replies = [answer() for _ in range(4)]
    assert len(set(map(said, replies))) > 1
    assert max(reply.usage.total_tokens for reply in replies) == 512


def test_choices_have_seeds_that_count_up(server):
    reply = ask(server, n=3, temperature=1, seed=-1)
    alone = [ask(server, temperature=1, seed=seed) for seed in (-1, 0, 1)]
    assert [choice.message.content for choice in reply.choices] == list(map(said, alone))
    assert len(set(map(said, alone))) == 3
    assert reply.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert reply.usage.completion_tokens == sum(each.usage.completion_tokens for each in alone)


@pytest.mark.parametrize("narrow", [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_each_filter_of_sampling_is_applied(server, narrow):
    assert said(ask(server, temperature=2, extra_body=narrow)) == said(ask(server))


def test_a_penalty_is_applied_under_either_name(server):
    names = "repetition_penalty", "repeat_penalty"
    (penalized,) = {said(ask(server, extra_body={name: 5})) for name in names}
    assert penalized != said(ask(server))


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_an_answer_is_the_same_alone_among_eight_cached_and_predicted(server, temperature):
    def answer(number, **options):
        text = f"Count to {number} at {temperature}. " * 4
        return ask(server, text, temperature=temperature, seed=number, max_tokens=40, **options)

    def prediction(text):
        return {"type": "content", "content": text}

    alone = [answer(number, extra_body={"cache_prompt": False}) for number in range(8)]
    expected = list(map(said, alone))
    assert len(set(expected)) > 5
    assert not any(each.usage.prompt_tokens_details.cached_tokens for each in alone)
    with ThreadPoolExecutor(8) as threads:
        assert list(map(said, threads.map(answer, range(8)))) == expected

    accepted = 0
    for number, text in enumerate(expected):
        cached = answer(number)
        right = answer(number, prediction=prediction(text))
        wrong = answer(number, prediction=prediction([{"type": "text", "text": "No. " * 9}]))
        assert said(cached) == said(right) == said(wrong) == text
        assert cached.usage.prompt_tokens_details.cached_tokens > cached.usage.prompt_tokens / 2
        assert wrong.usage.completion_tokens_details.rejected_prediction_tokens > 30
        accepted += right.usage.completion_tokens_details.accepted_prediction_tokens
    assert accepted > 0


def test_a_salt_keeps_a_prompt_from_other_clients(server):
    def cached(salt):
        reply = ask(server, "A secret. " * 9, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens > 50  # more than a header

    assert [cached("a"), cached("b"), cached(None), cached("a")] == [False, False, False, True]


def test_parts_and_the_developer_role_give_the_plain_prompt(server):
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": "there"}]
    spelled = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello\nthere"}]
    assert said(ask(server, spelled)) == said(ask(server, plain))


def test_what_asks_nothing_is_accepted(server):
    neutral = {
        "frequency_penalty": 0,
        "presence_penalty": 0.0,
        "logprobs": False,
        "top_logprobs": None,
        "logit_bias": {},
        "response_format": {"type": "text"},
        "tools": [TOOL],
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "reasoning_effort": "none",
        "store": False,
        "audio": None,
        "user": "someone",
        "metadata": {"team": "a"},
    }
    assert said(ask(server, extra_body=neutral)) == said(ask(server))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"tools": [TOOL]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"continue_final_message": True}}, "chat_template_kwargs"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"seed": 10**30}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 500}, "max_tokens"),
        ({"max_tokens": 5, "max_completion_tokens": 6}, "max_completion_tokens"),
        ({"n": 17}, "n"),
        ({"stop": ""}, "stop[0]"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"prediction": {"type": "content", "content": "x" * 600}}, "prediction"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [HELLO[0] | {"images": ["aGk="]}]}, "messages[0]"),
        ({"messages": [{"role": "assistant", "content": "So", "prefix": True}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 60_000}]}, "messages"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [1, tiny.VOCABULARY]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [1] * 512}, "prompt"),
        ({"prompt": "a", "logprobs": 0}, "logprobs"),
        ({"prompt": "a", "echo": True}, "echo"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    if "prompt" in fields:
        response = post(server, COMPLETIONS, fields)
    else:
        response = post(server, CHAT, {"messages": HELLO} | fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(server, "x" * 600, stream=True)
    assert refused.value.code == "context_length_exceeded"
    assert refused.value.type == "invalid_request_error"
    with pytest.raises(openai.NotFoundError):
        server.client.chat.completions.create(model="other", messages=HELLO)
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def test_half_an_emoji_is_answered(server):
    messages = [{"role": "user", "content": "Hi \ud83d"}]
    prediction = {"type": "content", "content": "\ud83d"}
    body = {"messages": messages, "prediction": prediction, "max_tokens": 4}
    assert post(server, CHAT, body).status_code == 200


WORDS = "role", "content", "type", "text", "function", "name", "arguments", "tool_calls", "parts"
EDGES = 0, 1, -1, 2, 1e-320, 0.01, 100, 2**31, 2**63, 10**400, "", "\ud83d", "{", "user", "tool"
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from((*EDGES, *WORDS)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=6,
)
FIELDS = (
    *("messages", "prompt", "tools", "tool_choice", "chat_template_kwargs", "prediction", "stop"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "n", "cache_salt"),
    *("stream_options", "model", "logit_bias", "\ud83d"),
)


@settings(max_examples=200)
@given(name=st.sampled_from((*FIELDS, *WORDS)), value=VALUES)
def test_no_value_makes_the_server_fail(server, name, value):
    if name == "prompt":
        response = post(server, COMPLETIONS, {"prompt": value, "max_tokens": 2})
    elif name in WORDS:
        messages = [*HELLO, {"role": "assistant", "content": "Hi", name: value}, *HELLO]
        response = post(server, CHAT, {"messages": messages, "max_tokens": 2})
    else:
        response = post(server, CHAT, {"messages": HELLO, "max_tokens": 2, name: value})
    assert response.status_code in (200, 400, 404), server.job.err


def test_eval_measures_the_server_by_its_metrics(server, cli, prompts, tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKDRAFT_API_KEY", server.key)
    cached = server.metric("cached_tokens_total")
    flags = "--prompts", prompts, "--limit", 6, "--max-new-tokens", 16, "--concurrency", 1, 3
    cli("eval", "--server", server.url, *flags, "--json", tmp_path / "out.json")
    (domain,) = json.loads((tmp_path / "out.json").read_text())["domains"].values()
    for each in domain["rounds"]:
        from_passes = each["tokens"] - each["prompts"]
        assert each["acceptance_length"] == pytest.approx(from_passes / each["target_passes"])
        assert each["acceptance_length"] == pytest.approx(1 + sum(each["acceptance_by_position"]))
        assert each["acceptance_length"] > 1
    assert server.metric("cached_tokens_total") == cached


def test_the_metrics_count_what_usage_says(server):
    names = "prompt_tokens_total", "generation_tokens_total", "cached_tokens_total"
    names += "time_to_first_token_seconds_count", "finished_answers_total"
    ask(server, "Counted " * 9)
    before = [server.metric(name) for name in names]
    usage = ask(server, "Counted " * 9).usage
    added = [server.metric(name) - count for name, count in zip(names, before, strict=True)]
    cached = usage.prompt_tokens_details.cached_tokens
    assert added == [usage.prompt_tokens, usage.completion_tokens, cached, 1, 1]
