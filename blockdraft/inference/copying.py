"""Continuations that the prompt and the answer so far already hold."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest

MOST_MATCHES = 24
LONGEST_COUNTED = 32  # tokens; a longer match is no surer

Matches = dict[int, int]  # where earlier text ends as the current text does, and for how long


class History:
    def __init__(self, prompt: Sequence[int]) -> None:
        self.tokens = list(prompt[:-LONGEST_COUNTED])
        self.places: defaultdict[int, list[int]] = defaultdict(list)
        for place, token in enumerate(self.tokens):
            self.places[token].append(place)
        self.matches: Matches = {}
        self.extend(prompt[len(self.tokens) :])

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self.matches = self.after(self.matches, token)
            self.places[token].append(len(self.tokens))
            self.tokens.append(token)

    def after(self, matches: Matches, token: int) -> Matches:
        """The matches of a text that goes on with `token`: the longest, and then the latest."""
        tokens, last = self.tokens, len(self.tokens) - 1
        found = dict.fromkeys(self.places.get(token, ())[-MOST_MATCHES:], 1)
        for place, length in matches.items():
            if place < last and tokens[place + 1] == token:
                found[place + 1] = length + 1
        if len(found) > 2 * MOST_MATCHES:
            return dict(nlargest(MOST_MATCHES, found.items(), key=lambda item: item[::-1]))
        return found

    def continuations(self, matches: Matches) -> dict[int, tuple[int, float]]:
        """Each token that followed a match, with its longest match and its share of the votes."""
        tokens, last = self.tokens, len(self.tokens) - 1
        found: dict[int, tuple[int, int]] = {}
        for place, length in matches.items():
            if place < last:
                longest, votes = found.get(tokens[place + 1], (0, 0))
                length = min(length, LONGEST_COUNTED)
                found[tokens[place + 1]] = max(longest, length), votes + length * length
        total = sum(votes for _, votes in found.values())
        return {token: (longest, votes / total) for token, (longest, votes) in found.items()}
