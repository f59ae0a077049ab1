"""Turns that are too long are skipped cheaply, and never one that fits."""

import json
from collections import Counter
from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from blockdraft.data import lengths
from blockdraft.data.encoding import encode_prompt
from blockdraft.sources.example import Conversation
from blockdraft.sources.turns import Turns
from blockdraft.target.chat import Chat, TooLong
from tests import tiny

LIMIT = 100
EACH = "{% for m in messages %}"
END = "{% endfor %}>"
LAST_USER = (
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}"
    "{% endfor %}"
)
TEMPLATES = {
    "keeps all": EACH + "{{ m.reasoning_content }}{{ m.content }}" + END,
    "drops earlier reasoning": LAST_USER
    + EACH
    + "{{ m.reasoning_content if loop.index > last.user }}{{ m.content }}"
    + END,
    "keeps reasoning after a tool": EACH
    + "{{ m.reasoning_content if messages[-1].role == 'tool' }}{{ m.content }}"
    + END,
    "drops earlier results": LAST_USER
    + EACH
    + "{{ m.content if m.role != 'tool' or loop.index > last.user }}"
    + END,
    "keeps the last messages": "{% for m in messages[-3:] %}{{ m.content }}" + END,
}
SIZE = st.sampled_from([0, 1, 1, 1000])
TURNS = st.lists(st.tuples(SIZE, st.sampled_from(["user", "tool"]), SIZE), max_size=12)
tokenizer = cache(tiny.tokenizer)


def session(turns):
    """Each turn is the size of its reasoning, and the role and size of the next message."""
    messages = [{"role": "user", "content": "Go"}]
    for number, (thought, role, size) in enumerate(turns):
        messages.append({"role": "assistant", "content": "a", "reasoning_content": "r" * thought})
        messages.append({"role": role, "content": f"{number}" + "x" * size})
    return Conversation(messages, "log line 1", "")


@pytest.mark.parametrize("kind", TEMPLATES)
@settings(max_examples=10)
@given(TURNS)
@example([(1000, "tool", 1), (1, "user", 1), (1, "tool", 1), (1, "user", 1), (1, "tool", 1)])
@example([(1, "tool", 1000), (1, "user", 1), (1, "tool", 1), (1, "tool", 1000)])
def test_no_turn_that_fits_is_skipped(kind, turns):
    chat = Chat(tokenizer(), TEMPLATES[kind])
    examples = session(turns).examples()
    skipped = lengths.too_long_turns(examples, chat, LIMIT)
    for each in examples:
        ids = chat.prompt_ids(each.history)
        if len(ids) + 2 <= LIMIT:
            assert each.turn not in skipped
            assert encode_prompt(each, chat, LIMIT).prompt == ids


def test_text_of_few_and_long_tokens_is_not_taken_for_too_long():
    word = "<|a very long token, as for indentation|>"
    chat = Chat(tiny.tokenizer(special=[*tiny.SPECIAL, word]))
    (only,) = Conversation(tiny.chat(word * 70)["messages"], "", "").examples()
    assert 70 < encode_prompt(only, chat, LIMIT).start < LIMIT


@pytest.fixture
def work(monkeypatch):
    """Counts the messages that are loaded and rendered, and the characters that are tokenized."""
    counts = Counter()
    own = type(tokenizer())
    load = Turns.conversation
    render = own.apply_chat_template
    encode = Chat.encode

    def counted_load(self, row):
        conversation = load(self, row)
        counts["loaded"] += len(conversation.messages)
        return conversation

    def counted_render(self, messages, **options):
        counts["rendered"] += len(messages)
        return render(self, messages, **options)

    def counted_encode(self, text, special=False):
        counts["tokenized"] += len(text)
        return encode(self, text, special)

    monkeypatch.setattr(Turns, "conversation", counted_load)
    monkeypatch.setattr(own, "apply_chat_template", counted_render)
    monkeypatch.setattr(Chat, "encode", counted_encode)
    return counts


def test_preparing_ten_times_the_turns_is_ten_times_the_work_at_most(
    cli, target_folder, tmp_path, work
):
    def prepare(turns):
        work.clear()
        records = [tiny.chat(name, *["x" * 40, "y" * 40] * turns) for name in "ab"]
        log = tiny.write_jsonl(tmp_path / f"{turns}.jsonl", records)
        out = tmp_path / str(turns)
        flags = "--answers", "keep", "--features", "live", "--max-length", LIMIT
        cli("prepare", "--target", target_folder, "--data", log, "--out", out, *flags)
        manifest = json.loads((out / "data/manifest.json").read_text())
        assert manifest["counts"]["prompts"] == 2
        assert list(manifest["skipped"].values()) == [2 * (turns - 1)]
        return work.copy()

    few = prepare(12)
    many = prepare(120)
    assert many["loaded"] < 11 * few["loaded"]
    assert many["rendered"] < 11 * few["rendered"]
    assert many["tokenized"] < 2 * few["tokenized"]


def test_requests_that_begin_alike_are_tokenized_once_and_only_in_part(work):
    chat = Chat(tiny.tokenizer())
    for turns in range(2, 6):
        request = session([(0, "tool", 1000)] * turns).examples()[-1]
        with pytest.raises(TooLong, match=f"--max-length {LIMIT}"):
            encode_prompt(request, chat, LIMIT)
    assert 0 < work["tokenized"] < 1000


def test_shuffled_examples_are_marked_by_their_own_conversation():
    chat = Chat(tokenizer(), TEMPLATES["keeps all"])
    long, short = (session([(0, "tool", size)] * 20).examples() for size in (1000, 1))
    mixed = [each for pair in zip(long[::-1], short, strict=True) for each in pair]
    marks = [each.is_too_long for each in lengths.screened(mixed, chat, LIMIT)]
    assert marks[-20:] == [True, False] * 9 + [False, False]
