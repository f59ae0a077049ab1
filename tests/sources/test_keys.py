"""The digests by which run folders know their prompts, against their plain definitions."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.files import digest
from blockdraft.sources import example as example_module
from blockdraft.sources.example import Conversation, Keys
from blockdraft.sources.history import short_id
from blockdraft.sources.split import Split
from blockdraft.sources.turns import message_id
from tests import tiny

TEXT = st.sampled_from(["", "a", 'é"], [\n', "\ud83d"])
VALUE = st.sampled_from([None, 1.5, "é", [], {"b": [True], "a": {}}])
FIELDS = st.dictionaries(TEXT, VALUE, max_size=2)
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant", "tool"]), "content": TEXT},
    optional={"reasoning_content": TEXT, "extra": VALUE},
)
CONVERSATION = st.builds(
    Conversation,
    st.lists(MESSAGE, max_size=12).map(lambda later: tiny.chat("Hi")["messages"] + later),
    where=st.just(""),
    group=st.just(digest("a session")),
    tools=st.none() | st.lists(FIELDS, max_size=2),
    variables=st.none() | FIELDS,
    suffix=st.none() | TEXT,
)


def plain_key(example, with_answer):
    own = example.conversation
    parts = [own.messages[: example.turn], own.tools, example.answer if with_answer else None]
    return digest(*parts, *filter(None, [own.variables, own.suffix]))


@settings(max_examples=20)
@given(CONVERSATION, st.randoms())
def test_a_key_is_the_digest_of_the_whole_history(conversation, random):
    keys = Keys(conversation)
    for example in conversation.examples():
        for with_answer in (False, True):
            expected = plain_key(example, with_answer)
            assert example.key(with_answer) == example.alone().key(with_answer) == expected
            if random.random() < 0.7:  # some turns are passed over
                assert keys.of(example, with_answer) == expected


@given(CONVERSATION)
def test_a_logged_turn_is_known_by_its_message_the_one_before_and_their_repeats(conversation):
    expected = {}
    history_id = conversation.group
    previous = ""
    repeats = Counter()
    for index, message in enumerate(conversation.messages):
        if message["role"] != "system":
            current = message_id(message)
            repeats[previous, current] += 1
            context = conversation.group, previous, repeats[previous, current]
            expected[index] = short_id(digest(context, current)), short_id(history_id)
            history_id = digest(history_id, current)
            previous = current
    expected[len(conversation.messages)] = short_id(history_id), short_id(history_id)
    for each in Split([conversation], False, 0).candidates():
        assert (each.turn_id, each.history_id) == expected[each.turn]


def test_the_text_that_is_hashed_grows_in_line_with_the_turns(monkeypatch):
    sizes = []
    encode = example_module.sorted_json

    def counted(value):
        sizes.append(len(encode(value)))
        return encode(value)

    def hashed(turns):
        sizes.clear()
        messages = tiny.chat(*(f"{n:0100}" for n in range(2 * turns)))["messages"]
        assert Split([Conversation(messages, "", "")], True, 0).size == turns
        return sum(sizes)

    monkeypatch.setattr(example_module, "sorted_json", counted)
    assert 9 < hashed(200) / hashed(20) < 11


def test_a_taken_example_holds_no_later_message_and_only_the_last_is_cut():
    messages = tiny.chat("a", "b", "c", "d")["messages"]
    taken = Split([Conversation(messages, "", "", cut=True)], True, 0).take(0, 2)
    found = {len(each.conversation.messages): each.cut for each, _ in taken}
    assert found == {2: False, 4: True}
