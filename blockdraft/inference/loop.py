"""The one decoding loop. It sees token ids only, and with no draft it decodes plainly."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from blockdraft.inference.proposer import Proposer
from blockdraft.inference.rules import Proposal, Rule
from blockdraft.inference.sampling import noise_keys
from blockdraft.model.cache import KVCache, Span
from blockdraft.model.draft import Draft
from blockdraft.model.target import Target
from blockdraft.model.trace import Trace

SPECULATIVE_BATCH = 8  # with a block in each row, a few rows already fill a pass


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    seed: int = 0


@dataclass
class Answer:
    index: int  # of its request
    request: Request
    room: int  # tokens that it may still take
    tokens: list[int] = field(default_factory=list)
    produced: list[int] = field(default_factory=list)  # by each verification pass
    ended: bool = False  # at an end token, not at a limit
    traces: list[Trace] = field(default_factory=list)  # one per pass, when recorded

    @property
    def anchor(self) -> int:
        """The position of the last token, which the target has not yet run on."""
        return len(self.request.prompt) + len(self.tokens) - 1

    @property
    def done(self) -> bool:
        return self.ended or self.room <= 0


@dataclass
class Decoder:
    target: Target
    rule: Rule
    draft: Draft | None = None
    record: tuple[int, ...] = ()  # taps to trace for training; only with no draft
    on_tokens: Callable[[Answer], None] | None = None

    @torch.no_grad()
    def decode(self, requests: Sequence[Request], batch_size: int = 1) -> Iterator[Answer]:
        """Yield answers as they end. Each hands its row of the batch to a waiting request."""
        limit = self.target.shape.context_limit
        waiting = deque(
            Answer(index, request, min(request.max_new_tokens, limit - len(request.prompt)))
            for index, request in enumerate(requests)
        )
        if not waiting:
            return
        capacity = max(len(a.request.prompt) + a.room for a in waiting) + self.block_size
        rows = min(batch_size, len(waiting), self.target.rows_that_fit(capacity))
        cache = KVCache(rows, capacity)
        proposer = (
            Proposer(self.draft, self.target, KVCache(rows, capacity)) if self.draft else None
        )
        active = [self._prefill(waiting.popleft(), row, cache, proposer) for row in range(rows)]
        while active:
            for row in reversed(range(len(active))):
                while row < len(active) and active[row].done:
                    yield active[row]
                    if waiting:
                        active[row] = self._prefill(waiting.popleft(), row, cache, proposer)
                        continue
                    last = active.pop()
                    if row < len(active):
                        active[row] = last
                        for each in (cache, proposer.cache) if proposer else (cache,):
                            each.move(len(active), row, last.anchor)
            if active:
                self._step(active, cache, proposer)

    def answers(self, requests: Sequence[Request], batch_size: int = 1) -> list[Answer]:
        """All answers, in the order of their requests."""
        return sorted(self.decode(requests, batch_size), key=lambda answer: answer.index)

    @property
    def block_size(self) -> int:
        return self.draft.config.block_size if self.draft else 1

    @property
    def taps(self) -> tuple[int, ...]:
        return self.draft.config.target_layer_ids if self.draft else self.record

    def _prefill(
        self, answer: Answer, row: int, cache: KVCache, proposer: Proposer | None
    ) -> Answer:
        device, prompt = self.target.device, answer.request.prompt
        recorded = []
        for span, hidden, features in self.target.prefill(
            self._tensor([prompt]), row, cache, self.taps
        ):
            last = hidden[:, -1:]
            if proposer is not None:
                proposer.observe(features, span)
            elif self.record:
                recorded.append(features[0].bfloat16())
        logits = self.target.logits(last)
        if recorded:
            answer.traces.append(Trace.of(torch.cat(recorded), logits[0]))
        keys = noise_keys(self._seeds([answer]), span.positions[:, -1:] + 1)
        tokens, _ = self.rule.verify(logits, Proposal.empty(1, device), keys)
        self._emit(answer, tokens[0].tolist())
        return answer

    def _step(self, active: list[Answer], cache: KVCache, proposer: Proposer | None) -> None:
        """One draft pass and one target pass for every row."""
        widths = [min(self.block_size, answer.room + 1) for answer in active]
        span = Span.at(0, [answer.anchor for answer in active], max(widths), self.target.device)
        anchors = self._tensor([answer.tokens[-1] for answer in active])
        keys = noise_keys(self._seeds(active), span.positions + 1)
        if proposer is None:
            proposal = Proposal.empty(len(active), self.target.device)
        else:
            proposal = proposer.propose(anchors, span, self._tensor(widths), self.rule, keys)
        block = torch.cat([anchors[:, None], proposal.guesses], dim=1)
        hidden, features = self.target(block, span, cache, self.taps)
        logits = self.target.logits(hidden)
        if proposer is not None:
            proposer.observe(features, span)
        elif self.record:
            for answer, *parts in zip(active, *Trace.of(features, logits), strict=True):
                answer.traces.append(Trace(*parts))
        tokens, counts = self.rule.verify(logits, proposal, keys)
        results = torch.cat([counts[:, None], tokens], dim=1).tolist()
        for answer, (count, *chosen) in zip(active, results, strict=True):
            answer.produced.append(self._emit(answer, chosen[:count]))

    def _emit(self, answer: Answer, tokens: list[int]) -> int:
        """Append tokens up to the limit or an end token. Returns how many were taken."""
        before = len(answer.tokens)
        for token in tokens:
            if not answer.done:
                answer.tokens.append(token)
                answer.room -= 1
                answer.ended = token in self.target.stop_ids
        if self.on_tokens is not None:
            self.on_tokens(answer)
        return len(answer.tokens) - before

    def _seeds(self, answers: list[Answer]) -> Tensor:
        return self._tensor([answer.request.seed % 2**63 for answer in answers])

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, device=self.target.device)


@torch.no_grad()
def pass_seconds(target: Target, rows: int) -> float:
    """Time one plain pass over this many rows."""
    ids = torch.zeros(rows, 1, dtype=torch.long, device=target.device)
    span, cache, times = Span.at(0, [1] * rows, 1, target.device), KVCache(rows, 2), []
    for _ in range(3):
        begun = time.monotonic()
        target.logits(target(ids, span, cache)[0]).argmax(dim=-1).tolist()
        times.append(time.monotonic() - begun)
    return min(times)
