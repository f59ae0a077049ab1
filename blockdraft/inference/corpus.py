"""The corpus: n-grams of a run's training answers, as a source of guesses.

The n-grams form a trie in flat arrays, which takes one sort for each length to build. A text is
known by the longest n-gram that it ends with. What follows it is estimated by interpolated
Kneser-Ney smoothing, which backs off from that n-gram to ever shorter ones.
"""

from bisect import bisect_left
from collections.abc import Sequence
from heapq import nlargest
from typing import NamedTuple

import numpy as np

from blockdraft.yielding import yield_point

LONGEST_MATCH = 6  # tokens before a guess
DISCOUNT = 0.75  # what each successor of an n-gram gives up to those of the shorter one
MOST_SUCCESSORS = 8
MIN_PROBABILITY = 0.01
CACHED_NGRAMS = 2**14
EMPTY = 0  # the n-gram of no tokens, which every text ends with


class Text(NamedTuple):
    ids: np.ndarray
    start: int  # of the answer. The tokens before it are matched, but never guessed.


class Ngrams(NamedTuple):
    """An n-gram is an index into these. They are sorted by length, prefix and last token."""

    last_tokens: np.ndarray
    prefixes: np.ndarray  # the n-gram without its last token
    suffixes: np.ndarray  # the n-gram without its first token
    counts: np.ndarray  # how often it ends within an answer


def ngrams_by_length(texts: Sequence[Text]) -> list[Ngrams]:
    """From the empty one up to a longest match with its successor."""
    ids = np.concatenate([text.ids for text in texts])
    offsets = np.concatenate([np.arange(len(text.ids)) for text in texts])
    is_answer = np.concatenate([np.arange(len(text.ids)) >= text.start for text in texts])
    vocabulary = int(ids.max()) + 1

    levels = [Ngrams(*np.zeros((4, 1), dtype=np.int32))]
    known = 1
    endings = np.full(len(ids), EMPTY)  # the n-gram of the last length that ends at each position
    for length in range(1, LONGEST_MATCH + 2):
        yield_point()
        ends = np.flatnonzero(offsets >= length - 1)
        keys = endings[ends - 1] * vocabulary + ids[ends]
        distinct, ranks = np.unique(keys, return_inverse=True)
        suffixes = np.empty_like(distinct)
        suffixes[ranks] = endings[ends]
        counts = np.bincount(ranks[is_answer[ends]], minlength=len(distinct))
        columns = distinct % vocabulary, distinct // vocabulary, suffixes, counts
        levels.append(Ngrams(*(column.astype(np.int32) for column in columns)))
        endings[ends] = known + ranks
        known += len(distinct)
    return levels


class Corpus:
    def __init__(self, texts: Sequence[Text]) -> None:
        levels = ngrams_by_length(texts)
        self.answer_tokens = int(levels[1].counts.sum())
        self.largest_token = int(levels[1].last_tokens.max())
        self._matchable = sum(len(level.counts) for level in levels[:-1])  # the rest is too long
        last_tokens, prefixes, suffixes, counts = map(np.concatenate, zip(*levels, strict=True))
        del levels  # a second copy of all

        # Kneser-Ney: but for the longest, an n-gram counts once for each token that came before it.
        counts[: self._matchable] = np.bincount(suffixes[counts > 0], minlength=self._matchable)
        # The n-grams that continue n-gram i by one token lie from `children[i]` to the next one's.
        children = np.ones(self._matchable + 1, dtype=np.int32)
        children[1:] += np.bincount(prefixes[1:], minlength=self._matchable).cumsum()

        # A view gives Python's own integers, several times faster than an array does.
        self._last_tokens = last_tokens.data
        self._suffixes = suffixes.data
        self._counts = counts.data
        self._children = children.data
        # With `lru_cache` it would refer to itself, and outlive a server's next corpus.
        self._known: dict[int, dict[int, float]] = {}

    def ending(self, tokens: list[int]) -> int:
        """The longest match of a text's end."""
        ngram = EMPTY
        for token in tokens[-LONGEST_MATCH:]:
            ngram = self.after(ngram, token)
        return ngram

    def after(self, ngram: int, token: int) -> int:
        """The longest match of a text that ended with `ngram`, and goes on with `token`."""
        while True:
            end = self._children[ngram + 1]
            child = bisect_left(self._last_tokens, token, self._children[ngram], end)
            if child < end and self._last_tokens[child] == token:
                return child if child < self._matchable else self._suffixes[child]
            if ngram == EMPTY:
                return EMPTY
            ngram = self._suffixes[ngram]

    def successors(self, ngram: int) -> dict[int, float]:
        """The likeliest next tokens, with their probabilities."""
        found = self._known.get(ngram)
        if found is None:
            if len(self._known) >= CACHED_NGRAMS:
                self._known = {}
            found = self._known[ngram] = self._successors(ngram)
        return found

    def _successors(self, ngram: int) -> dict[int, float]:
        shorter = {} if ngram == EMPTY else self.successors(self._suffixes[ngram])
        counts = self._counts
        children = range(self._children[ngram], self._children[ngram + 1])
        followed = [child for child in children if counts[child]]
        if not followed:
            return shorter

        total = sum(counts[children.start : children.stop])
        backoff = DISCOUNT * len(followed) / total
        found = {token: backoff * probability for token, probability in shorter.items()}
        for child in nlargest(MOST_SUCCESSORS, followed, key=counts.__getitem__):
            token = self._last_tokens[child]
            found[token] = found.get(token, 0.0) + (counts[child] - DISCOUNT) / total
        best = sorted(found, key=found.__getitem__, reverse=True)[:MOST_SUCCESSORS]
        return {token: found[token] for token in best if found[token] >= MIN_PROBABILITY}
