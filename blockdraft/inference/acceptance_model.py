"""The probability that the target accepts a token, from what the sources of guesses say of it.

It is a small multinomial logistic regression. It learns from every verified token, so it follows
the traffic, the temperature and the draft at hand. It decides only speed, never a token.
"""

from collections.abc import Container
from dataclasses import dataclass
from math import exp, log
from operator import mul

ANY_OTHER = -1  # stands for all tokens that no source names
LEARNING_RATE = 0.01
MIN_VOTE_SHARE = 0.1  # for a token that only the lookup names
# The log-probability of such a token, against that of all the draft's unnamed tokens together.
UNNAMED = -4.0
CORPUS_FLOOR = 0.002  # the probability of a token that the corpus does not name

# The kinds of token, each with an offset of its own.
OTHER_AT_ROOT = 0
OTHER_BELOW = 1
MATCHED = 2  # plus the bit length of the token's longest match, which is 0 without one

# For each token that may follow a node: its kind, and the inputs that the slopes multiply. Those
# that are left off the end are 0.
Evidence = dict[int, tuple[int, tuple[float, ...]]]


def log_of_rest(probability: float) -> float:
    return log(max(1e-3, 1 - probability))


def gather_evidence(
    drafted: dict[int, float] | None, looked_up: dict[int, tuple[int, float]], is_root: bool
) -> Evidence:
    """From `Lattice.likely_tokens`, within the block, and `NgramLookup.continuations`.

    The inputs are the draft's log-probability, and the log of the share of the lookup's votes.
    """
    named = drafted or {}
    unnamed = log_of_rest(sum(map(exp, named.values())))
    evidence: Evidence = {token: (MATCHED, (value, 0.0)) for token, value in named.items()}
    for token, (length, share) in looked_up.items():
        if share >= MIN_VOTE_SHARE or token in named:
            value = 0.0 if drafted is None else named.get(token, unnamed + UNNAMED)
            votes = log(max(share, MIN_VOTE_SHARE))
            evidence[token] = MATCHED + length.bit_length(), (value, votes)
    evidence[ANY_OTHER] = OTHER_AT_ROOT if is_root else OTHER_BELOW, (unnamed, 0.0)
    return evidence


def gather_evidence_with_corpus(
    drafted: dict[int, float] | None,
    looked_up: dict[int, tuple[int, float]],
    successors: dict[int, float],
    seen: Container[int],
    is_root: bool,
) -> Evidence:
    """Also from `Corpus.successors`, and the tokens that the sequence holds so far.

    The draft and the corpus matter less for a token that the lookup names, so their
    log-probabilities have two slopes each. The inputs are:

    0. whether the draft leaves the token unnamed
    1. the corpus's probability
    2. without a match: the draft's log-probability,
    3. the corpus's,
    4. and whether the sequence holds the token
    5. with a match: the draft's log-probability,
    6. the corpus's,
    7. and the log of the share of the lookup's votes
    """
    named = drafted or {}
    unnamed = log_of_rest(sum(map(exp, named.values())))
    if_unnamed = 0.0 if drafted is None else unnamed + UNNAMED
    voted = [token for token, (_, share) in looked_up.items() if share >= MIN_VOTE_SHARE]

    evidence: Evidence = {}
    inputs: tuple[float, ...]
    for token in {*named, *successors, *voted}:
        is_unnamed = 1.0 if drafted is not None and token not in named else 0.0
        draft = named.get(token, if_unnamed)
        probability = successors.get(token, CORPUS_FLOOR)
        corpus = log(probability)
        if token in looked_up:
            length, share = looked_up[token]
            votes = log(max(share, MIN_VOTE_SHARE))
            inputs = is_unnamed, probability, 0.0, 0.0, 0.0, draft, corpus, votes
            evidence[token] = MATCHED + length.bit_length(), inputs
        else:
            is_seen = 1.0 if token in seen else 0.0
            inputs = is_unnamed, probability, draft, corpus, is_seen
            evidence[token] = MATCHED, inputs

    inputs = 0.0, 0.0, unnamed, log_of_rest(sum(successors.values()))
    evidence[ANY_OTHER] = OTHER_AT_ROOT if is_root else OTHER_BELOW, inputs
    return evidence


@dataclass
class AcceptanceModel:
    """The first weights come from held-out answers. Without a corpus they lie between the fits at
    temperatures 0 and 1. With one they are the greedy fit of eval/fit_acceptance.py."""

    slopes: list[float]  # by input
    offsets: list[float]  # by the kind of token

    @classmethod
    def with_draft(cls) -> "AcceptanceModel":
        by_match = [-1.95, 0.65, 2.1, 3.2, 4.3, 4.4, 5.2]
        return cls(slopes=[0.55, 1.05], offsets=[-0.4, -0.3, *by_match])

    @classmethod
    def without_draft(cls) -> "AcceptanceModel":
        by_match = [0.0, -1.05, 0.1, 0.75, 1.7, 1.8, 3.0]
        return cls(slopes=[0.0, 1.05], offsets=[-0.35, -0.4, *by_match])

    @classmethod
    def with_draft_and_corpus(cls) -> "AcceptanceModel":
        return cls(
            slopes=[0.26, 2.22, 0.37, 0.22, 0.48, 0.27, -0.15, 0.87],
            offsets=[-0.74, -1.01, -2.85, -1.54, -0.54, 0.38, 1.17, 1.97, 3.16],
        )

    @classmethod
    def with_corpus_alone(cls) -> "AcceptanceModel":
        return cls(
            slopes=[0.0, 2.71, 0.0, 0.49, 0.86, 0.0, 0.02, 0.83],
            offsets=[-0.94, -0.99, -3.19, -1.42, -0.43, 0.45, 1.11, 1.98, 3.43],
        )

    def probabilities(self, evidence: Evidence) -> dict[int, float]:
        odds = {
            token: exp(sum(map(mul, self.slopes, inputs)) + self.offsets[kind])
            for token, (kind, inputs) in evidence.items()
        }
        total = sum(odds.values())
        return {token: each / total for token, each in odds.items()}

    def learn(self, evidence: Evidence, emitted: int) -> None:
        """One step of gradient ascent on the log-likelihood."""
        if emitted not in evidence:
            emitted = ANY_OTHER
        for token, probability in self.probabilities(evidence).items():
            kind, inputs = evidence[token]
            observed = 1.0 if token == emitted else 0.0
            step = LEARNING_RATE * (observed - probability)
            for index, value in enumerate(inputs):
                self.slopes[index] += step * value
            self.offsets[kind] += 4 * step  # each offset is met less often than the slopes
