from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.inference.corpus import (
    DISCOUNT,
    LONGEST_MATCH,
    MIN_PROBABILITY,
    MOST_SUCCESSORS,
    Corpus,
    Text,
)
from blockdraft.inference.lookup import NgramLookup
from blockdraft.inference.tree import Tree, TreeBuilder

TOKENS = st.integers(0, 2)


def corpus_of(*pairs):
    return Corpus([Text(np.array(prompt + answer), len(prompt)) for prompt, answer in pairs])


def kneser_ney(pairs, context):
    """By the definition, without the tokens that become too unlikely on the way."""
    ngrams = Counter()
    for prompt, answer in pairs:
        ids = prompt + answer
        for end in range(len(prompt) + 1, len(ids) + 1):
            ngrams.update(tuple(ids[start:end]) for start in range(end))

    found = {}
    for length in range(min(len(context), LONGEST_MATCH) + 1):
        match = tuple(context[len(context) - length :])
        if length == LONGEST_MATCH:
            counts = Counter({ngram[-1]: n for ngram, n in ngrams.items() if ngram[:-1] == match})
        else:
            longer = [ngram for ngram in ngrams if len(ngram) == length + 2]
            counts = Counter(ngram[-1] for ngram in longer if ngram[1:-1] == match)
        if counts:
            backoff = DISCOUNT * len(counts) / counts.total()
            found = {token: backoff * value for token, value in found.items()}
            for token, count in counts.items():
                found[token] = found.get(token, 0) + (count - DISCOUNT) / counts.total()
            found = {token: value for token, value in found.items() if value >= MIN_PROBABILITY}
    return found


@settings(max_examples=100)
@given(
    pairs=st.lists(
        st.tuples(st.lists(TOKENS, max_size=8), st.lists(TOKENS, min_size=1, max_size=20)),
        min_size=1,
        max_size=4,
    ),
    start=st.lists(st.integers(0, 3), max_size=5),
)
def test_successors_have_the_probabilities_of_kneser_ney_by_brute_force(pairs, start):
    """The text runs through all of the corpus, so it meets long matches and every boundary."""
    corpus = corpus_of(*pairs)
    text = start + [token for prompt, answer in pairs for token in prompt + answer]
    ngram = corpus.ending([])
    for end, token in enumerate(text, 1):
        ngram = corpus.after(ngram, token)
        assert ngram == corpus.ending(text[:end])
        assert corpus.successors(ngram) == pytest.approx(kneser_ney(pairs, text[:end]))


def test_a_prompt_is_matched_and_never_guessed():
    corpus = corpus_of(([1, 2, 3], [7, 8]), ([4, 5, 3], [9, 8]))
    after_prompt = corpus.successors(corpus.ending([1, 2, 3]))
    assert after_prompt[7] > 2 * after_prompt[9]
    assert set(corpus.successors(corpus.ending([1]))) == {7, 8, 9}


def test_of_many_successors_the_most_frequent_are_kept():
    pairs = [([100 + n, 99], [token]) for token in range(20) for n in range(token + 1)]
    corpus = corpus_of(*pairs)
    assert set(corpus.successors(corpus.ending([99]))) == set(range(20)[-MOST_SUCCESSORS:])


def test_a_tree_joins_the_corpus_and_the_sequence_within_one_path():
    """The corpus leads up to a name, which only the prompt can finish."""
    corpus = corpus_of(*[([n], [1, 2, 3, 4, 5]) for n in range(10, 20)])
    lookup = NgramLookup([5, 50, 51, 60, 1, 2])
    tree = TreeBuilder(corpus).grow(Tree([2]), None, lookup, width=16, max_depth=8)
    children = tree.children()
    node = 0
    for token in (3, 4, 5, 50, 51):
        assert (node, token) in children
        node = children[node, token]
