import shutil
from itertools import zip_longest

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.decoders import ByteFallback
from tokenizers.models import BPE
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from blockdraft import InputError, Speculator, with_draft
from blockdraft.config import Sampling
from blockdraft.formats.dflash import Origin, save_draft
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.inference.text import Detokenizer, Stops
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


@pytest.mark.parametrize("strings", [[], ["never"]])
def test_a_stream_decodes_each_token_a_bounded_number_of_times(strings, monkeypatch):
    chat = Chat(tiny.tokenizer())
    answer = "née à Paris. " * 60
    tokens = chat.encode(answer)
    decoded = []
    text, step = Chat.text, Detokenizer.step
    monkeypatch.setattr(Chat, "text", lambda *given: decoded.extend(given[1]) or text(*given))
    monkeypatch.setattr(Detokenizer, "step", lambda *given: decoded.append(0) or step(*given))
    stops = Stops(chat, strings)
    sequence = Sequence(Request([0], len(tokens), stops=stops), len(tokens))

    def updates():
        for token in tokens:
            sequence.extend([token], frozenset())
            yield sequence

    pieces = list(stops.stream(updates()))
    assert ("".join(pieces), len(pieces) > 600) == (answer, True)
    assert len(decoded) < 32 * len(tokens)  # against 450 times, if each update decoded all


def test_a_result_tells_why_it_ended_and_how_long_its_prompt_was(speculator):
    (ended,) = speculator.generate([[1, 2, 3]], 4, chain=True)
    assert (ended.finish_reason, ended.tokens[-1], ended.prompt_tokens) == ("stop", tiny.END, 3)
    (cut,) = speculator.generate([[1, 2, 3]], len(ended.tokens) - 1, chain=True)
    assert cut.finish_reason == "length"


def test_numpys_and_torchs_scalars_mean_what_pythons_do(speculator):
    expected = speculator.generate(["Hi"], 6, 0.5, top_k=9, seed=3, tree_nodes=4)
    given = {"top_k": np.int8(9), "seed": torch.tensor(3), "tree_nodes": np.array(4)}
    assert speculator.generate(["Hi"], np.uint8(6), np.float16(0.5), **given) == expected
    with pytest.raises(InputError, match="temperature must be a finite number"):
        speculator.stream("Hi", temperature=np.float32("nan"))
    with pytest.raises(InputError, match="top-p must be at most 1"):
        Sampling(top_p=np.float32(2))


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
        ({"prompts": {"role": "user", "content": "Hi"}}, "must be a list"),
        ({"prompts": [{"role": "user", "content": "Hi"}]}, "a list of messages"),
        ({"temperature": np.float32("nan")}, "temperature must be a finite number"),
        ({"temperature": torch.tensor(-1.0)}, "temperature must be at least 0"),
        ({"temperature": "hot"}, "temperature must be a finite number"),
        ({"max_new_tokens": np.int64(0)}, "max-new-tokens must be at least 1"),
        ({"top_k": 2.5}, "top_k must be a whole number"),
        ({"seed": float("nan")}, "seed must be a finite number"),
        ({"tools": {"name": "f"}}, "tools must be a list"),
        ({"tools": [print]}, "Cannot read tools"),
        ({"prompts": [[1]], "tools": [{"type": "function", "name": "f"}]}, "tools go only with"),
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


def test_a_pickled_mask_vector_needs_allow_pickle(target_folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(target_folder)
    target = tiny.target(model)
    draft = tmp_path / "draft"
    save_draft(tiny.draft(target, own_mask=True), Origin(target.identity), draft)
    torch.save({"mask_token_id": 0, "embedding": torch.ones(32)}, draft / "mask_embedding.pt")
    for load in (Speculator.from_pretrained, with_draft):
        with pytest.raises(InputError, match="is a pickle"):
            load(draft)

    expected = tiny.reference_answer(model, [1, 2, 3], 4)
    speculator = Speculator.from_pretrained(draft, target_folder, allow_pickle=True)
    assert speculator.generate([[1, 2, 3]], 4, chain=True)[0].tokens == expected
    decoding = with_draft(draft, allow_pickle=True)
    output = model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4, custom_generate=decoding)
    assert output[0, 3:].tolist() == expected


def test_a_drafts_copy_of_the_targets_table_is_not_held_twice(target_folder, tmp_path):
    target = tiny.target(AutoModelForCausalLM.from_pretrained(target_folder))
    draft = tiny.draft(target, own_embedding=True, own_lm_head=True)
    draft.embed_tokens.weight.copy_(target.embedding)
    save_draft(draft, Origin(target.identity), tmp_path / "draft")
    loaded = Speculator.from_pretrained(tmp_path / "draft", target_folder)._models.draft
    assert loaded.embed_tokens is None
    assert loaded.lm_head is not None


def test_a_prediction_saves_passes_and_changes_no_text(tmp_path):
    """These tokens are printable ASCII, so that a text encodes to the tokens that it came from."""
    model = tiny.model(eos_token_id=None)
    model.lm_head.weight.data[94:] = 0
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    plain = Speculator.from_pretrained(None, tmp_path)
    (expected,) = plain.generate(["Hi"], 40)
    predictions = [expected.text, "quite another text", None]
    right, wrong, none = plain.generate(["Hi"] * 3, 40, prediction=predictions, tree_nodes=16)
    assert right.tokens == wrong.tokens == none.tokens == expected.tokens
    assert len(right.produced) == 3 < len(none.produced) / 3
    assert "".join(plain.stream("Hi", 40, prediction=expected.text)) == expected.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prediction": [1]}, "must be text"),
        ({"prediction": ["a", "b"]}, "2 predictions for 1 prompts"),
        ({"prediction": "a", "chain": True}, "needs trees"),
        ({"prediction": "a", "temperature": 1, "verify": "rejection"}, "needs trees"),
    ],
)
def test_a_prediction_that_cannot_be_used_is_refused(speculator, options, message):
    with pytest.raises(InputError, match=message):
        speculator.generate(["Hi"], **options)
