"""N-gram lookup as engines have it, replayed over an answer. It is what every draft must beat.

It finds the longest n-gram that the context ends with and has held before, and guesses what
followed its first occurrence. vLLM's `ngram` method and transformers' prompt lookup do the same.
"""

from blockdraft.yielding import yield_point

LONGEST_NGRAM = 5  # the shortest is 1, under which lookup accepts the most


def replay_lookup(prompt: list[int], answer: list[int], guesses: int) -> list[int]:
    """The tokens that each pass produces. The answer's first token comes from the prefill."""
    text = "".join(map(chr, prompt + answer))  # a character for each token, for a fast search
    produced = []
    end = len(prompt) + 1
    while end < len(text):
        yield_point()
        guessed = continuation(text, end, guesses)
        accepted = 0
        for guess, token in zip(guessed, text[end : end + guesses], strict=False):
            if guess != token:
                break
            accepted += 1
        produced.append(min(accepted + 1, len(text) - end))
        end += produced[-1]
    return produced


def continuation(text: str, end: int, guesses: int) -> str:
    """The guesses after `text[:end]`."""
    follows = end  # the position after the best match
    start = 0
    for length in range(1, min(LONGEST_NGRAM, end - 1) + 1):
        # A longer match holds the shorter one, so it cannot end any earlier.
        start = text.find(text[end - length : end], max(0, start - 1), end - 1)
        if start < 0:
            break
        follows = start + length
    return text[follows : min(follows + guesses, end)]
