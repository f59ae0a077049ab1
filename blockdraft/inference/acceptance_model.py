"""The probability that the target accepts a token, from what the draft and the lookup say of it.

It is a small multinomial logit that goes on learning from every verified token, so it follows the
traffic, the temperature and the draft at hand. It decides only speed, never a token.
"""

from collections.abc import Iterable
from math import exp, log

ANY_OTHER = -1  # stands for all tokens that neither the draft nor the lookup names
LEARNING_RATE = 0.01
MIN_VOTE_SHARE = 0.1  # for a token that only the lookup names
# The log-probability of such a token, against that of all the draft's unnamed tokens together.
UNNAMED = -4.0

# The weights are two slopes, and then an offset for each kind of token.
DRAFT_SLOPE = 0
VOTE_SLOPE = 1
OTHER_AT_ROOT = 2
OTHER_BELOW = 3
MATCHED = 4  # plus the bit length of the token's longest match, which is 0 without one
# Between the fits to the default run's held-out answers at temperatures 0 and 1.
WITH_DRAFT = (0.55, 1.05, -0.4, -0.3, -1.95, 0.65, 2.1, 3.2, 4.3, 4.4, 5.2)
WITHOUT_DRAFT = (0.0, 1.05, -0.35, -0.4, 0.0, -1.05, 0.1, 0.75, 1.7, 1.8, 3.0)

# For each token that may follow a node: the draft's log-probability, the log of its share of the
# lookup's votes, and the index of its offset.
Evidence = dict[int, tuple[float, float, int]]


def gather_evidence(
    drafted: dict[int, float] | None, looked_up: dict[int, tuple[int, float]], is_root: bool
) -> Evidence:
    """From `Lattice.likely_tokens`, within the block, and `NgramLookup.continuations`."""
    named = drafted or {}
    unnamed = log(max(1e-3, 1 - sum(map(exp, named.values()))))
    evidence = {token: (value, 0.0, MATCHED) for token, value in named.items()}
    for token, (length, share) in looked_up.items():
        if share >= MIN_VOTE_SHARE or token in named:
            value = 0.0 if drafted is None else named.get(token, unnamed + UNNAMED)
            evidence[token] = value, log(max(share, MIN_VOTE_SHARE)), MATCHED + length.bit_length()
    evidence[ANY_OTHER] = unnamed, 0.0, OTHER_AT_ROOT if is_root else OTHER_BELOW
    return evidence


class AcceptanceModel:
    def __init__(self, weights: Iterable[float]) -> None:
        self.weights = list(weights)

    def probabilities(self, evidence: Evidence) -> dict[int, float]:
        weights = self.weights
        odds = {
            token: exp(weights[DRAFT_SLOPE] * drafted + weights[VOTE_SLOPE] * votes + weights[kind])
            for token, (drafted, votes, kind) in evidence.items()
        }
        total = sum(odds.values())
        return {token: each / total for token, each in odds.items()}

    def learn(self, evidence: Evidence, emitted: int) -> None:
        """One step of gradient ascent on the log-likelihood."""
        if emitted not in evidence:
            emitted = ANY_OTHER
        for token, probability in self.probabilities(evidence).items():
            drafted, votes, kind = evidence[token]
            observed = 1.0 if token == emitted else 0.0
            step = LEARNING_RATE * (observed - probability)
            self.weights[DRAFT_SLOPE] += step * drafted
            self.weights[VOTE_SLOPE] += step * votes
            self.weights[kind] += 4 * step  # each offset is met less often than the two slopes
