import shutil
from itertools import zip_longest

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.decoders import ByteFallback
from tokenizers.models import BPE
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from blockdraft import InputError, Speculator
from blockdraft.config import Sampling
from blockdraft.inference.sequence import Request
from blockdraft.inference.text import Detokenizer
from blockdraft.target.chat import Chat
from tests import tiny


@pytest.fixture(scope="module")
def speculator(trained):
    return Speculator.from_pretrained(trained / "draft")


def test_text_messages_and_ids_are_one_prompt(speculator, target_folder):
    messages = tiny.chat("Count to 3!!!")["messages"]
    ids = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    results = speculator.generate(["Count to 3!!!", messages, ids], max_new_tokens=16, tree_nodes=6)
    expected = tiny.reference_answer(AutoModelForCausalLM.from_pretrained(target_folder), ids, 16)
    assert [result.tokens for result in results] == [expected] * 3
    assert results[0].text == tiny.tokenizer().decode(expected, skip_special_tokens=True)
    assert max(results[0].produced) > 1


def test_a_seed_gives_the_text_of_plain_decoding(speculator, target_folder):
    plain = Speculator.from_pretrained(None, target_folder)
    ours, theirs = (
        [result.tokens for result in each.generate(["Hi"] * 3, 16, 0.9, seed=[5, 6, 5])]
        for each in (speculator, plain)
    )
    assert ours == theirs
    assert ours[0] == ours[2] != ours[1]


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(0, 20), st.integers(1, 4))
def test_a_stream_and_a_stop_string_give_the_text_of_a_whole_answer(speculator, seed, start, size):
    """The tiny target's tokens are bytes, so its characters and stops often span several."""
    options = {"temperature": 0.5, "seed": seed, "repetition_penalty": 1.1}
    (whole,) = speculator.generate(["Count to 3!!!"], 30, **options, chain=True)
    assert "".join(speculator.stream("Count to 3!!!", 30, **options)) == whole.text
    stop = whole.text[start : start + size].rstrip("\ufffd") or "never"
    (cut,) = speculator.generate(["Count to 3!!!"], 30, stop=["unmet", stop], **options)
    assert cut.text == whole.text.split(stop)[0]
    assert cut.tokens == whole.tokens[: len(cut.tokens)]
    assert stop not in tiny.tokenizer().decode(cut.tokens[:-1]).rstrip("\ufffd")
    assert "".join(speculator.stream("Count to 3!!!", 30, stop=stop, **options)) == cut.text


def test_a_stream_survives_bytes_that_change_how_earlier_ones_read():
    """With byte fallback, one bad byte turns the character before it into replacement marks."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    core = Tokenizer(BPE(vocabulary, [], byte_fallback=True))
    core.decoder = ByteFallback()
    detokenizer = Detokenizer(Chat(PreTrainedTokenizerFast(tokenizer_object=core)))
    pieces = [detokenizer.step(token) for token in (0xC3, 0xA9, 0xFF, 256, 256)]
    assert pieces == ["", "é", "", "a", "a"]


def test_a_stream_that_is_left_unread_does_not_disturb_the_next_answer(speculator):
    expected = speculator.generate(["Count to 4"], 16, chain=True)
    stream = speculator.stream("Hi", 64, chain=True)
    next(stream)
    stream.close()
    assert speculator.generate(["Count to 4"], 16, chain=True) == expected


def test_two_streams_can_be_read_in_turns(speculator):
    streams = [speculator.stream(prompt, 16) for prompt in ("Hi", "Count to 4")]
    texts = ["".join(pieces) for pieces in zip(*zip_longest(*streams, fillvalue=""), strict=True)]
    assert texts == [result.text for result in speculator.generate(["Hi", "Count to 4"], 16)]


@pytest.mark.parametrize("nodes", [None, 6])
def test_under_rejection_a_seed_repeats_its_answer(speculator, nodes):
    def answers():
        return speculator.generate(
            ["Hi"] * 8, 24, 0.6, 1, 0, range(8), "rejection", tree_nodes=nodes
        )

    assert answers() == answers()


def test_the_shortlist_is_optional_and_a_wrong_one_is_named(speculator, trained, tmp_path):
    folder = shutil.copytree(trained / "draft", tmp_path / "draft")
    (expected,) = speculator.generate(["Hi"], 8)
    (folder / "shortlist.json").write_text('{"tokens": [5, 9, 200]}')
    models = Speculator.from_pretrained(folder)._models
    engine = models.engine(Sampling())
    first = engine.submit(Request(models.encode("Hi"), 8))
    engine.step()
    assert [sorted(slot) for slot in first.lattice.candidates] == [[5, 9, 200]] * 3
    (folder / "shortlist.json").unlink()
    assert Speculator.from_pretrained(folder).generate(["Hi"], 8)[0].tokens == expected.tokens
    (folder / "shortlist.json").write_text('{"tokens": [999]}')
    with pytest.raises(InputError, match=r"shortlist\.json"):
        Speculator.from_pretrained(folder)


def test_without_a_seed_each_answer_is_fresh(speculator):
    first, second = speculator.generate(["Hi", "Hi"], 16, temperature=5.0)
    assert first.tokens != second.tokens


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "Hi"}, "must be a list"),
        ({"prompts": ["Hi", []]}, "prompt 2"),
        ({"prompts": [[999]]}, "token ids below 259"),
        ({"prompts": ["x" * 600]}, "under 512"),
        ({"seed": [1, 2]}, "2 seeds for 1 prompts"),
        ({"temperature": -1}, "temperature must be at least 0"),
        ({"top_p": 0}, "top-p must be above 0"),
        ({"max_new_tokens": 0}, "max-new-tokens must be at least 1"),
        ({"stop": [""]}, "not empty"),
        ({"min_p": 2}, "min-p must be at most 1"),
        ({"tree_nodes": 65}, "tree-nodes must be at most 64"),
        ({"tree_nodes": 4, "chain": True}, "verifies no tree"),
        ({"batch_size": 0}, "batch-size must be at least 1"),
        ({"verify": "loose"}, "coupled, rejection or tokenwise"),
    ],
)
def test_bad_arguments_are_named(speculator, arguments, message):
    with pytest.raises(InputError, match=message):
        speculator.generate(**{"prompts": ["Hi"]} | arguments)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"hidden_size": 64}, "needs hidden size 32, not 64"), ({"seed": 1}, "learned the weights")],
)
def test_a_draft_for_another_target_is_refused(trained, tmp_path, changes, reason):
    with pytest.raises(InputError, match=f"made for another target.*{reason}"):
        Speculator.from_pretrained(trained / "draft", tiny.save_target(tmp_path, **changes))
