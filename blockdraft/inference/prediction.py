"""A predicted output: text that the answer is expected to repeat, with some edits.

The answer is aligned with it token by token. After an edit, the alignment goes on from the place
that matches the answer's end best and lies nearest to where it left off. How far to trust a guess
follows from the length of that match, and from how such guesses have fared in this answer.
"""

from bisect import bisect_left
from collections import defaultdict
from math import log2
from typing import NamedTuple

from blockdraft.inference.acceptance_model import ANY_OTHER
from blockdraft.inference.lookup import Matches

NEAREST = 12  # occurrences of a token that are tried, on each side of the cursor
SURE_RUN = 16  # matching tokens, from which on no other place is tried
SETTLED_RUN = 4  # matching tokens that move the cursor
NEAR = 8  # tokens past the cursor, within which a match begins as a settled one
DISTANCE_WEIGHT = 0.5  # matching tokens that a place needs more, for twice the distance
BACKWARD = 4  # a step back counts as so many forward
# Guesses that were right and wrong, as assumed at the start, by the bit length of their run.
PRIORS = ((0.2, 1.8), (1.0, 4.0), (2.0, 3.0), (3.0, 1.0), (8.0, 1.0), (40.0, 1.0))


class Alignment(NamedTuple):
    position: int  # of the prediction's token that should come next
    run: int  # of the tokens that matched before it, up to `SURE_RUN`; 0 within an edit
    cursor: int  # past the last settled match
    matches: Matches  # all places that are still tried


class Prediction:
    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.positions: defaultdict[int, list[int]] = defaultdict(list)  # of each token
        for position, token in enumerate(tokens):
            self.positions[token].append(position)
        self.alignment = Alignment(0, SURE_RUN, 0, {-1: SURE_RUN})
        self.right = [right for right, _ in PRIORS]
        self.wrong = [wrong for _, wrong in PRIORS]
        self.accepted: set[int] = set()  # the positions that came into the answer as guesses

    def follow(self, token: int, was_guessed: bool) -> None:
        """Take in the answer's next token."""
        position, run, _, _ = self.alignment
        if self.tokens[position : position + 1] == [token]:
            self.right[run.bit_length()] += 1
            if was_guessed:
                self.accepted.add(position)
        else:
            self.wrong[run.bit_length()] += 1
        self.alignment = self.after(self.alignment, token)

    def after(self, alignment: Alignment, token: int) -> Alignment:
        """The alignment of an answer that goes on with `token`."""
        position, run, cursor, _ = alignment
        if run == SURE_RUN and self.tokens[position : position + 1] == [token]:
            return Alignment(position + 1, run, position + 1, {position: run})

        matches = self._matches_after(alignment, token)
        if not matches:
            # The first wrong token may have replaced one. Further ones are taken as inserted.
            return Alignment(cursor + 1 if position == cursor and run else cursor, 0, cursor, {})
        best = max(matches, key=lambda end: matches[end] - remoteness(end, cursor))
        if matches[best] >= SETTLED_RUN:
            cursor = best + 1
        return Alignment(best + 1, matches[best], cursor, matches)

    def blended(self, alignment: Alignment, shares: dict[int, float]) -> dict[int, float]:
        """The other sources' probabilities for the next token, with its own guess raised.

        The guess gets its odds against all tokens but their best one, so a doubtful guess takes
        little from a sure one.
        """
        if alignment.position >= len(self.tokens):
            return shares
        guess = self.tokens[alignment.position]
        kind = alignment.run.bit_length()
        best = max((share for token, share in shares.items() if token != ANY_OTHER), default=0.0)
        weight = (1 - best) * self.right[kind] / self.wrong[kind]
        known = shares.get(guess, 0.0)
        if weight <= known:
            return shares
        total = 1 - known + weight
        return {token: share / total for token, share in (shares | {guess: weight}).items()}

    def _matches_after(self, alignment: Alignment, token: int) -> Matches:
        cursor = alignment.cursor
        occurrences = self.positions.get(token, [])
        middle = bisect_left(occurrences, cursor)
        matches = dict.fromkeys(occurrences[max(0, middle - NEAREST) : middle + NEAREST], 1)
        for end, run in alignment.matches.items():
            if self.tokens[end + 1 : end + 2] == [token]:
                is_near = cursor <= end < cursor + NEAR
                matches[end + 1] = min(SURE_RUN, max(run + 1, SETTLED_RUN if is_near else 0))
        return matches


def remoteness(end: int, cursor: int) -> float:
    distance = end - cursor if end >= cursor else BACKWARD * (cursor - end)
    return DISTANCE_WEIGHT * log2(1 + distance)
