import pytest
from transformers import AutoModelForCausalLM

from blockdraft import InputError, Speculator
from tests import tiny


@pytest.fixture(scope="module")
def speculator(trained):
    return Speculator.from_pretrained(trained / "draft")


def test_text_messages_and_ids_are_one_prompt(speculator, target_folder):
    messages = tiny.chat("Count to 3!!!")["messages"]
    ids = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    results = speculator.generate(["Count to 3!!!", messages, ids], max_new_tokens=16)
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
        ({"verify": "loose"}, "coupled or rejection"),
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
