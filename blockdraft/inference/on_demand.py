"""Room in the KV cache for a server's requests, which seldom say how long their answers may be.

A sequence gets room for the tokens that it has, and more as it grows. The cache grows in large
steps and is kept between requests, so most requests allocate nothing. On a CPU, whose memory is
taken only when it is written, the rows start as large as they may be.
"""

from blockdraft.inference.admission import FEWEST_SLOTS, GROWTH, FlatAdmission
from blockdraft.inference.flat_runner import FlatRunner
from blockdraft.inference.prefix_cache import PrefixCache
from blockdraft.inference.runner import ModelRunner, graphed_rows, power_of_two, round_up
from blockdraft.inference.sequence import Sequence

ROOMY = 1.5  # times what is needed now
TIGHT = 1.1  # if memory is short
ROW_STEP = 512  # tokens


def promised_bytes(runner: ModelRunner, prefix_cache: PrefixCache | None) -> int:
    """What the prefix cache may still take of a GPU's free memory."""
    if prefix_cache is None or runner.device.type == "cpu":
        return 0
    return prefix_cache.max_bytes - prefix_cache.nbytes


class RowsOnDemand:
    def __init__(self, runner: ModelRunner, width: int, prefix_cache: PrefixCache | None) -> None:
        self.runner = runner
        self.width = width
        self.prefix_cache = prefix_cache

    def make_room(self, sequences: list[Sequence], max_batch_size: int) -> bool:
        """For the next step of each, if memory allows. One sequence alone always gets it."""
        runner = self.runner
        target = runner.target
        rows = len(sequences)
        needed = max(each.anchor_position for each in sequences) + self.width
        if rows <= runner.cache.rows and needed <= runner.cache.capacity:
            return True

        longest = target.shape.context_limit + self.width
        roomy, tight = (min(longest, round_up(int(needed * x), ROW_STEP)) for x in (ROOMY, TIGHT))
        promised = promised_bytes(runner, self.prefix_cache)
        budget = target.row_cache_budget(runner.cache.nbytes() - promised)
        ample = runner.cache.capacity
        wanted = max(power_of_two(rows), runner.cache.rows)
        if runner.device.type == "cpu":
            per_row = budget // max_batch_size - target.row_bytes(0)
            ample = min(longest, per_row // target.probed.bytes_per_token())
            wanted = max_batch_size
        for capacity in (ample if ample >= needed else roomy, roomy, tight):
            fitting = budget // target.row_bytes(capacity)
            if fitting >= rows:
                break
        if rows > max(1, fitting):
            return False
        rows = max(rows, min(wanted, fitting, max_batch_size))
        runner.grow(rows, capacity, [each.held_tokens for each in sequences])
        return True


class SlotsOnDemand(FlatAdmission):
    def __init__(self, runner: FlatRunner, width: int, prefix_cache: PrefixCache | None) -> None:
        super().__init__(runner, width)
        self.prefix_cache = prefix_cache

    def make_room(self, sequences: list[Sequence], max_batch_size: int) -> bool:
        """For the next step of each, if memory allows.

        One sequence alone always gets it once it holds no tokens, as after a preemption.
        """
        rows = graphed_rows(max_batch_size)
        self.runner.reserve(rows, self.runner.cache.capacity, keep_content=True)
        for sequence in sequences:
            if sequence.anchor_position + self.width <= len(sequence.slots):
                continue
            placed = [each for each in sequences if each.slots]
            if not self._place(sequence, placed):
                self._enlarge(sequences, rows)
                if not self._place(sequence, placed):
                    return False
        return True

    def _size(self, sequence: Sequence) -> int:
        return self._full_size(sequence) - max(0, sequence.remaining_tokens - GROWTH)

    def _enlarge(self, sequences: list[Sequence], rows: int) -> None:
        """While sequences hold tokens, the new cache must fit beside the old."""
        runner = self.runner
        has_content = any(each.held_tokens for each in sequences)
        least = runner.cache.capacity
        needed = self.spare + sum(map(self._size, sequences))
        if len(sequences) == 1 and not has_content:
            least = max(least, needed)
        if not has_content:
            runner.close()  # so that its memory counts as free
        promised = promised_bytes(runner, self.prefix_cache)
        roomy = power_of_two(max(int(needed * ROOMY), FEWEST_SLOTS))
        fitting = runner.slots_that_fit(rows, self.width, promised)
        runner.reserve(rows, max(least, min(roomy, fitting)), has_content)
