"""The probability that the target accepts a token, from what the draft and the lookup say of it.

It is a small multinomial logistic regression. It learns from every verified token, so it follows
the traffic, the temperature and the draft at hand. It decides only speed, never a token.
"""

from dataclasses import dataclass
from math import exp, log

ANY_OTHER = -1  # stands for all tokens that neither the draft nor the lookup names
LEARNING_RATE = 0.01
MIN_VOTE_SHARE = 0.1  # for a token that only the lookup names
# The log-probability of such a token, against that of all the draft's unnamed tokens together.
UNNAMED = -4.0

# The kinds of token, each with an offset of its own.
OTHER_AT_ROOT = 0
OTHER_BELOW = 1
MATCHED = 2  # plus the bit length of the token's longest match, which is 0 without one

# For each token that may follow a node: the draft's log-probability, the log of its share of the
# lookup's votes, and its kind.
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


@dataclass
class AcceptanceModel:
    """The first weights lie between the fits to held-out answers at temperatures 0 and 1."""

    draft_slope: float
    vote_slope: float
    offsets: list[float]  # by the kind of token

    @classmethod
    def with_draft(cls) -> "AcceptanceModel":
        by_match = [-1.95, 0.65, 2.1, 3.2, 4.3, 4.4, 5.2]
        return cls(draft_slope=0.55, vote_slope=1.05, offsets=[-0.4, -0.3, *by_match])

    @classmethod
    def without_draft(cls) -> "AcceptanceModel":
        by_match = [0.0, -1.05, 0.1, 0.75, 1.7, 1.8, 3.0]
        return cls(draft_slope=0.0, vote_slope=1.05, offsets=[-0.35, -0.4, *by_match])

    def probabilities(self, evidence: Evidence) -> dict[int, float]:
        odds = {
            token: exp(self.draft_slope * drafted + self.vote_slope * votes + self.offsets[kind])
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
            self.draft_slope += step * drafted
            self.vote_slope += step * votes
            self.offsets[kind] += 4 * step  # each offset is met less often than the two slopes
