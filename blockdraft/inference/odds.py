"""The chance that the target takes a token, from what the draft and the history say of it.

It is a small multinomial logit that goes on learning from every verified token, so it follows the
traffic, the temperature and the draft at hand. It decides only speed, never a token.
"""

from dataclasses import dataclass, field
from math import exp, log

from blockdraft.inference.rules import OPEN

RATE = 0.01
LEAST_SHARE = 0.1  # of the history's votes, for a token that the draft does not name
UNNAMED = -4.0  # the log-chance of such a token, against that of all the draft's others together

# What the weights are for. A copied token's offset is at COPIED plus its match's bit length.
DRAFT, SHARE, NONE_AT_ROOT, NONE_BELOW, NOT_COPIED = range(5)
COPIED = NOT_COPIED
# Between the fits to the default run's held-out answers at temperatures 0 and 1.
WITH_DRAFT = (0.55, 1.05, -0.4, -0.3, -1.95, 0.65, 2.1, 3.2, 4.3, 4.4, 5.2)
WITHOUT_DRAFT = (0.0, 1.05, -0.35, -0.4, 0.0, -1.05, 0.1, 0.75, 1.7, 1.8, 3.0)

# The draft's log-chance, the log of the votes' share, and the place of an offset.
Evidence = tuple[float, float, int]
Options = dict[int, Evidence]  # by token; OPEN stands for every other


def options_from(
    drafted: dict[int, float] | None, copied: dict[int, tuple[int, float]], is_root: bool
) -> Options:
    named = drafted or {}
    rest = log(max(1e-3, 1 - sum(map(exp, named.values()))))
    options = {token: (value, 0.0, NOT_COPIED) for token, value in named.items()}
    for token, (length, share) in copied.items():
        if share >= LEAST_SHARE or token in named:
            value = 0.0 if drafted is None else named.get(token, rest + UNNAMED)
            options[token] = value, log(max(share, LEAST_SHARE)), COPIED + length.bit_length()
    options[OPEN] = rest, 0.0, NONE_AT_ROOT if is_root else NONE_BELOW
    return options


@dataclass
class Odds:
    weights: list[float] = field(default_factory=lambda: list(WITH_DRAFT))

    def chances(self, options: Options) -> dict[int, float]:
        weights = self.weights
        draft, share = weights[DRAFT], weights[SHARE]
        odds = [exp(draft * d + share * s + weights[offset]) for d, s, offset in options.values()]
        total = sum(odds)
        return {token: each / total for token, each in zip(options, odds, strict=True)}

    def learn(self, options: Options, taken: int) -> None:
        """One step of gradient ascent on the log-likelihood."""
        taken = taken if taken in options else OPEN
        for token, chance in self.chances(options).items():
            (drafted, share, offset), step = options[token], RATE * ((token == taken) - chance)
            self.weights[DRAFT] += step * drafted
            self.weights[SHARE] += step * share
            self.weights[offset] += 4 * step  # each offset is met less often than the two slopes
