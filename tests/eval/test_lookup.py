"""The baseline, against transformers' own prompt lookup."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

from blockdraft.eval.lookup import LONGEST_NGRAM, replay_lookup
from tests import tiny

TOKENS = st.lists(st.sampled_from([0, 1, 2, 0xD800, 200_000]), min_size=1, max_size=40)


@given(TOKENS, TOKENS, st.integers(1, 8))
def test_the_replay_makes_the_guesses_of_transformers(prompt, answer, guesses):
    peer = PromptLookupCandidateGenerator(
        eos_token_id=torch.tensor([-1]),
        num_output_tokens=guesses,
        max_matching_ngram_size=LONGEST_NGRAM,
        max_length=1000,
    )
    ids = prompt + answer
    expected = []
    end = len(prompt) + 1
    while end < len(ids):
        guessed = peer.get_candidates(torch.tensor([ids[:end]]))[0][0].tolist()
        start = end
        while end < min(len(guessed), len(ids)) and guessed[end] == ids[end]:
            end += 1
        end = min(end + 1, len(ids))
        expected.append(end - start)
    assert replay_lookup(prompt, answer, guesses) == expected


def test_eval_shows_lookup_on_the_same_answers_with_as_many_guesses(cli, trained, tmp_path):
    text = "the quick brown fox jumps over a lazy dog"
    log = tiny.write_jsonl(
        tmp_path / "log.jsonl", [tiny.chat(f"{n} {text}", text) for n in range(24)]
    )
    flags = "--draft", trained / "draft", "--prompts", log, "--estimate", "--json", tmp_path / "o"
    for guesses in (1, 3):
        shown = cli("eval", *flags, "--draft-tokens", guesses)
        results = json.loads((tmp_path / "o").read_text())
        domain = results["domains"]["log"]
        length = domain["lookup"]["acceptance_length"]
        assert length == pytest.approx(1 + guesses, rel=0.15)
        assert domain["lookup"]["ratio"] == pytest.approx(domain["acceptance_length"] / length)
        assert domain["draft_tree"]["acceptance_length"] > domain["acceptance_length"]
    assert results["settings"]["baseline_corpus_tokens"] > 0
    assert results["verdict"]["engine"] == "lookup"
    assert "In an engine: use n-gram lookup, not the draft" in shown.out
    assert f"is under the {length:.2f} of n-gram lookup" in shown.out
    assert "tree of draft, lookup and corpus" in (tmp_path / "o.html").read_text()
    assert "verdict good" not in (tmp_path / "o.html").read_text()
