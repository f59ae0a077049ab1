"""Answers that repeat themselves. They flatter any draft, and teach it nothing."""

WINDOW = 8  # tokens
LEAST_DISTINCT = 0.8  # the share of distinct windows under which an answer loops
ENDING_REPEATS = 16  # windows in a row


def loops(tokens: list[int]) -> bool:
    windows = [tuple(tokens[i : i + WINDOW]) for i in range(len(tokens) - WINDOW + 1)]
    return len(set(windows)) < LEAST_DISTINCT * len(windows)


class LoopStop:
    """Ends one answer once it loops, and has said nothing new for a while."""

    def __init__(self) -> None:
        self.windows: set[tuple[int, ...]] = set()
        self.repeats = 0

    def __call__(self, tokens: list[int]) -> bool:
        """It must hear the answer after each new token."""
        if len(tokens) < WINDOW:
            return False
        window = tuple(tokens[-WINDOW:])
        self.repeats = self.repeats + 1 if window in self.windows else 0
        self.windows.add(window)
        is_looping = len(self.windows) < LEAST_DISTINCT * (len(tokens) - WINDOW + 1)
        return is_looping and self.repeats >= ENDING_REPEATS
