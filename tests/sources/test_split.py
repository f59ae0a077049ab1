from hypothesis import given
from hypothesis import strategies as st

from blockdraft.config import ColumnSettings
from blockdraft.sources.conversations import conversation_of
from blockdraft.sources.example import Conversation
from blockdraft.sources.split import Split
from tests import tiny


def listed(result):
    return [(example.history[0]["content"], held) for example, held in result.take(0, result.size)]


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 9)), min_size=1), st.randoms())
def test_no_prompt_or_group_is_on_both_sides_whatever_the_order(items, random):
    conversations = [Conversation(tiny.chat(f"p{p}")["messages"], "", f"g{g}") for p, g in items]
    result = Split(conversations, False, 0)
    assert sorted(text for text, _ in listed(result)) == sorted({f"p{p}" for p, _ in items})
    training, held = (
        {e.conversation.group for e, held in result.take(0, result.size) if held == side}
        for side in (0, 1)
    )
    assert training
    assert not training & held
    assert bool(held) == (len(training | held) > 1)
    random.shuffle(conversations)
    assert listed(Split(conversations, False, 0)) == listed(result)


def test_requests_of_one_logged_session_stay_together_and_count_once():
    records = [
        tiny.chat(*[f"session {n}", "a", "b", "c"][:turns]) for n in range(40) for turns in (2, 4)
    ]
    result = Split([conversation_of(r, "", ColumnSettings()) for r in records], True, 0)
    assert (len(result.take(0, result.size)), result.duplicates) == (80, 40)
    held = [text for text, held in listed(result) if held]
    assert (len(held), len(set(held))) == (4, 2)


def test_a_greeting_before_the_first_question_is_no_example():
    opening = [{"role": "system", "content": "S"}, {"role": "assistant", "content": "Hello"}]
    (example,) = Conversation(opening + tiny.chat("Why?")["messages"], "", "").examples()
    assert example.history[-1]["content"] == "Why?"
