"""N-gram lookup: where the text so far repeats itself, guess what followed the last time."""

from collections import defaultdict
from heapq import nlargest

MOST_MATCHES = 24
LONGEST_COUNTED = 32  # tokens; a longer match is no surer

# Earlier positions at which the text ended as it does now, each with the length of the match.
Matches = dict[int, int]


class NgramLookup:
    """Over one sequence's prompt and answer."""

    def __init__(self, prompt: list[int]) -> None:
        self.tokens = list(prompt[:-LONGEST_COUNTED])
        self.positions: defaultdict[int, list[int]] = defaultdict(list)  # of each token
        for position, token in enumerate(self.tokens):
            self.positions[token].append(position)
        self.matches: Matches = {}
        self.extend(prompt[len(self.tokens) :])

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self.matches = self.after(self.matches, token)
            self.positions[token].append(len(self.tokens))
            self.tokens.append(token)

    def after(self, matches: Matches, token: int) -> Matches:
        """The matches of a text that goes on with `token`: the longest, and then the latest."""
        last = len(self.tokens) - 1
        found = dict.fromkeys(self.positions.get(token, ())[-MOST_MATCHES:], 1)
        for position, length in matches.items():
            if position < last and self.tokens[position + 1] == token:
                found[position + 1] = length + 1
        if len(found) > 2 * MOST_MATCHES:
            best = nlargest(MOST_MATCHES, found, key=lambda position: (found[position], position))
            return {position: found[position] for position in best}
        return found

    def continuations(self, matches: Matches) -> dict[int, tuple[int, float]]:
        """Each token that followed a match, with its longest match and its share of the votes."""
        last = len(self.tokens) - 1
        found: dict[int, tuple[int, int]] = {}
        for position, length in matches.items():
            if position < last:
                token = self.tokens[position + 1]
                length = min(length, LONGEST_COUNTED)
                longest, votes = found.get(token, (0, 0))
                found[token] = max(longest, length), votes + length * length
        total = sum(votes for _, votes in found.values())
        return {token: (longest, votes / total) for token, (longest, votes) in found.items()}
