"""The model runner: the device's side of a step, and the owner of the KV caches.

A decoding step runs the target on each row's tree, chooses a token at every node, keeps the path of
accepted guesses in the caches, and has the proposer guess again. On a GPU no shape in it depends on
data and nothing waits for the device, so a CUDA graph can hold it. The host then reads the new
tokens and the next guesses together.

This runner has a row of the cache for each sequence. `flat_runner.py` puts them all in one.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockdraft.devices import send
from blockdraft.draft.cached import RingCache
from blockdraft.inference.graphs import Graphs
from blockdraft.inference.prefill import Prefill
from blockdraft.inference.prefix_cache import Computed
from blockdraft.inference.proposer import Lattice, Proposal, Proposer
from blockdraft.inference.sampling import gumbel, noise_keys, penalized
from blockdraft.inference.sequence import Sequence
from blockdraft.inference.tree import MAX_WIDTH, Tree, as_nodes
from blockdraft.inference.verification import Nodes, Rule
from blockdraft.target.adapter import Target
from blockdraft.target.cache import KVCache, Span
from blockdraft.target.top import greedy
from blockdraft.target.trace import Trace

GRAPHED_TOKENS = 1024  # a larger pass hides the launches, and its logits would swell the pool
# Over rows, a graph serves only some lengths:
GRAPHED_ROWS = 16  # a larger batch meets too many shapes
GRAPHED_LENGTH = 256  # a graph attends to a multiple of this
GRAPHED_CAPACITY = 1024  # with room to spare, later requests can use the same graphs

Groups = list[tuple[Rule, slice | Tensor]]  # each way of sampling in a batch, and its rows


class RowInputs(NamedTuple):
    """Each [batch]."""

    anchors: Tensor  # positions
    seeds: Tensor
    remaining_tokens: Tensor
    first_slots: Tensor

    @classmethod
    def of(cls, sequences: list[Sequence], padding: int = 0) -> "RowInputs":
        """A row of padding has one token of context, in slots that no sequence uses."""
        ones = [1] * padding
        zeros = [0] * padding
        return cls(
            anchors=torch.tensor([each.anchor_position for each in sequences] + ones),
            seeds=torch.tensor([each.request.seed for each in sequences] + zeros),
            remaining_tokens=torch.tensor([each.remaining_tokens for each in sequences] + ones),
            first_slots=torch.tensor([each.slots.start for each in sequences] + zeros),
        )

    def chain(self, first_row: int, width: int, end: int) -> Span:
        """`width` tokens from each anchor on."""
        positions = self.anchors[:, None] + torch.arange(width, device=self.anchors.device)
        rows = slice(first_row, first_row + len(positions))
        return Span(rows, self.first_slots[:, None] + positions, positions, end)


class Verdict(NamedTuple):
    counts: Tensor  # [batch]: the accepted guesses, and the target's own token after them
    tokens: Tensor  # [batch, width], of which the first `counts` are emitted
    order: Tensor  # [batch, width]: the nodes, with the accepted path first


class StepOutputs(NamedTuple):
    """On the device."""

    verdict: Verdict
    proposal: Proposal | None
    noise: Tensor | None  # [batch, guesses, k]: Gumbel noise for the proposal's candidates
    # Of the accepted path, and of what follows it in the verdict's order:
    trace: Trace | None
    features: Tensor | None = None


class StepResult(NamedTuple):
    """For one sequence, on the host."""

    tokens: list[int]
    lattice: Lattice | None
    trace: Trace | None
    features: Tensor | None = None  # unrounded, of the anchor and the accepted guesses

    def cut(self, count: int) -> "StepResult":
        """A decoding step's, for a sequence that took only its first tokens."""
        trace = None if self.trace is None else Trace(*(each[:count] for each in self.trace))
        features = None if self.features is None else self.features[:count]
        return StepResult(self.tokens[:count], self.lattice, trace, features)


def round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def power_of_two(value: int) -> int:
    """The least that is not below the value."""
    return 1 << (value - 1).bit_length()


def graphed_rows(rows: int) -> int:
    """A batch is padded to 1, 2, 3, 4, 6, 8, 12, 16, 24 or a multiple of 16 rows, and from 64 on to
    one of 32, so that few graphs serve all batches."""
    return round_up(rows, min(32, max(1, power_of_two(rows) // 4)))


def padded(rows: list[list[int]], width: int) -> Tensor:
    """Each row repeats its last token, which adds no new one to those that it has seen."""
    return torch.tensor([row + row[-1:] * (width - len(row)) for row in rows])


def along(values: Tensor, path: Tensor, branches: bool) -> Tensor:
    """Those of a path's nodes. [batch, width, size], [batch, count] -> [batch, count, size]"""
    if not branches:  # a slice copies nothing
        return values[:, : path.shape[1]]
    return values[torch.arange(len(path), device=path.device)[:, None], path]


def newest_tokens(
    features: Tensor, span: Span, lengths: list[int], count: int
) -> tuple[Tensor, Span]:
    """Of a prefill's chunk, each row's last tokens, and none of its padding, which could take
    their places in a ring. A row with fewer repeats its first."""
    width = features.shape[1]
    stops = send(torch.tensor(lengths), features.device) - span.positions[:, 0]
    back = torch.arange(-min(count, width), 0, device=features.device)
    index = (stops.clamp(max=width)[:, None] + back).clamp(min=0)
    positions = span.positions.gather(1, index)
    kept = features.take_along_dim(index[..., None], dim=1)
    return kept, Span(span.rows, positions, positions, span.end)


class ModelRunner:
    pads_into_rows = True  # whether a graph's padding overwrites the rows after the batch

    def __init__(
        self, target: Target, proposer: Proposer | None = None, trace_taps: tuple[int, ...] = ()
    ) -> None:
        if proposer and trace_taps and trace_taps != proposer.taps:
            raise ValueError(f"Traces must have the draft's taps, {proposer.taps}.")
        self.target = target
        self.proposer = proposer
        self.device = target.device
        self.records_traces = bool(trace_taps)
        self.keeps_features = False  # whether a step's results have them, for a prefix cache
        self.taps = proposer.taps if proposer else trace_taps
        self.window = proposer.window if proposer else None
        # On a CPU, reading a result in mid-step is free.
        self.may_sync = self.device.type == "cpu" and not target.uses_graphs
        self.graphs: Graphs | None = None
        self.cache: KVCache
        self.draft_cache: KVCache
        self.seen: Tensor  # [rows, vocabulary]: the tokens so far, for the repetition penalty
        self.release()

    def prefill(self, prefills: list[Prefill], first_row: int, propose: bool) -> list[StepResult]:
        """Into consecutive rows, which hold the cached parts of their prompts already."""
        with self.no_grad():
            hidden, features = self._run_prompts(prefills, first_row)
        sequences = [each.sequence for each in prefills]
        return self.first_tokens(sequences, first_row, hidden, features, propose)

    def first_tokens(
        self,
        sequences: list[Sequence],
        first_row: int,
        hidden: Tensor,
        features: list[Tensor],
        propose: bool,
    ) -> list[StepResult]:
        """From each prompt's final state, [batch, 1, hidden], and for traces its features."""
        prompts = [each.ids for each in sequences]
        groups = self._groups(sequences)
        with self.no_grad():
            logits = self.target.logits(hidden)

            # From here on it is a decoding step, whose trees are the prompts' last tokens alone.
            rows = RowInputs(*self._on_device(RowInputs.of(sequences)))
            nodes = Nodes(*self._on_device(as_nodes([Tree(each[-1:]) for each in prompts], 1)))
            longest = max(map(len, prompts))
            span = rows.chain(first_row, 1, longest)
            ids = send(padded(prompts, longest), self.device)
            self.seen[span.rows].zero_().scatter_(1, ids, True)
            verdict = self._verify(logits, nodes, rows, span, groups)
            proposal, noise = (
                self._propose(verdict, rows, span, groups) if propose else (None, None)
            )
            results = self._read(StepOutputs(verdict, proposal, noise, None), sequences)
            for row, own in enumerate(features):
                trace = Trace.of(self.target, own, hidden[row], logits[row])
                results[row] = results[row]._replace(trace=trace.on_host())
            return results

    def _run_prompts(self, prefills: list[Prefill], first_row: int) -> tuple[Tensor, list[Tensor]]:
        """The final state of each prompt, [batch, 1, hidden], and for traces its features."""
        prompts = [each.sequence.request.prompt for each in prefills]
        width = max(each.uncached for each in prefills)
        # A narrower row computes some cached tokens again, and is padded only if it is too short.
        starts = [max(0, len(prompt) - width) for prompt in prompts]
        parts = [prompt[start:] for prompt, start in zip(prompts, starts, strict=True)]
        ids = send(padded(parts, width), self.device)

        lengths = [len(prompt) for prompt in prompts]
        recorded = []
        passes = self.target.prefill(ids, first_row, self.cache, self.taps, starts)
        for span, hidden, features in passes:
            last_chunk = hidden
            self._observe_prompts(features, span, lengths)
            if self.records_traces:
                recorded.append(features.bfloat16().cpu())
        # Only a prompt that goes alone has several chunks, so all end in the last one.
        from_end = [len(part) - width - 1 for part in parts]
        last_states = last_chunk[list(range(len(parts))), from_end][:, None]

        whole = []
        for row, computed in enumerate(torch.cat(recorded, dim=1) if recorded else ()):
            whole.append(prefills[row].with_copied(computed[: len(parts[row])]))
        return last_states, whole

    def _observe_prompts(self, features: Tensor, span: Span, lengths: list[int]) -> None:
        """Give the proposer what it will read of a chunk."""
        if self.proposer is None:
            return
        if self.window is not None:
            if span.end <= min(lengths) - self.window:
                return
            features, span = newest_tokens(features, span, lengths, self.window)
        self.proposer.observe(features, span, self.draft_cache)

    def run_chunk(
        self, sequence: Sequence, row: int, start: int, stop: int
    ) -> tuple[Tensor, Tensor]:
        """Prefill these positions. -> the last state [1, 1, hidden], and features on the host"""
        recorded = []
        with self.no_grad():
            ids = torch.tensor(sequence.ids[start:stop])
            for _, hidden, features in self._passes(sequence, row, ids, start):
                last_state = hidden[:, -1:]
                self._observe(sequence, row, start, features[0])
                recorded.append(features[0].cpu())
                start += features.shape[1]
            return last_state, torch.cat(recorded)

    def restore(self, sequence: Sequence, row: int, start: int, computed: Computed) -> None:
        """Take the positions from `start` on from a prefix cache, in place of a pass."""
        with self.no_grad():
            places = self.kv_of(sequence, row, start, start + computed.length)
            for place, stored in zip(places, computed.kv, strict=True):
                place.copy_(stored)
            self._observe(sequence, row, start, computed.features)

    def kv_of(self, sequence: Sequence, row: int, start: int, stop: int) -> list[Tensor]:
        """Views of these positions in the target's cache."""
        first = sequence.slots.start
        return self.cache.slots_of(self._cache_row(row), first + start, first + stop)

    def _passes(
        self, sequence: Sequence, row: int, ids: Tensor, start: int
    ) -> Iterator[tuple[Span, Tensor, Tensor]]:
        return self.target.prefill(
            send(ids[None], self.device), row, self.cache, self.taps, [start]
        )

    def _observe(self, sequence: Sequence, row: int, start: int, features: Tensor) -> None:
        """Give the proposer what it will read of a prompt's features from `start` on."""
        stop = start + len(features)
        if self.window is not None:
            start = max(start, sequence.anchor_position + 1 - self.window)
        if self.proposer is None or start >= stop:
            return
        at = Span.at(self._cache_row(row), [start], stop - start, self.device)
        span = Span(at.rows, sequence.slots.start + at.slots, at.positions, at.end)
        read = features[None, start - stop :].to(self.device)
        self.proposer.observe(read, span, self.draft_cache)

    def _cache_row(self, row: int) -> int:
        return row

    def decode(
        self,
        sequences: list[Sequence],
        trees: list[Tree],
        width: int,
        propose: bool,
        next_row_is_free: bool = True,
    ) -> list[StepResult]:
        """One tree for each of the first rows, padded to `width` nodes."""
        groups = self._groups(sequences)
        end = max(each.anchor_position for each in sequences) + width
        rows = min(graphed_rows(len(sequences)), len(self.seen))
        if self.pads_into_rows and not next_row_is_free:
            rows = len(sequences)
        with self.no_grad():
            # Mixed sampling runs eagerly, or every mix would need a recording of its own.
            if self.graphs is None or len(groups) > 1 or rows * width > GRAPHED_TOKENS:
                inputs = [*RowInputs.of(sequences), *as_nodes(trees, width)]
                branches = not all(tree.is_chain for tree in trees)
                outputs = self._decode(end, branches, propose, groups, *self._on_device(inputs))
            else:
                self.graphs.use(sequences[0].rule)
                padding = rows - len(sequences)
                nodes = as_nodes(trees + trees[-1:] * padding, width)
                inputs = [*RowInputs.of(sequences, padding), *nodes]
                end = self._key_bound(end)
                branches = width > 2  # two nodes are always a chain
                step = partial(self._decode, end, branches, propose, groups)
                outputs = self.graphs.run((end, propose), step, inputs)
            return self._read(outputs, sequences)

    def _key_bound(self, end: int) -> int:
        """The bound on a sequence's keys under which a step is recorded."""
        return min(round_up(end, GRAPHED_LENGTH), self.cache.capacity)

    def _decode(
        self, end: int, branches: bool, propose: bool, groups: Groups, *inputs: Tensor
    ) -> StepOutputs:
        rows = RowInputs(*inputs[: len(RowInputs._fields)])
        nodes = Nodes(*inputs[len(RowInputs._fields) :])
        width = nodes.tokens.shape[1]

        # Nodes lie side by side in the cache. A node's position follows from its depth.
        chain = rows.chain(0, width, end)
        span = chain
        if branches:
            positions = rows.anchors[:, None] + nodes.ancestors.sum(dim=-1) - 1
            span = Span(chain.rows, chain.slots, positions, end, nodes.ancestors)

        hidden, features = self.target(nodes.tokens.clamp(min=0), span, self.cache, self.taps)
        logits = self.target.logits(hidden)
        verdict = self._verify(logits, nodes, rows, span, groups)

        # Put the accepted path first. The next step overwrites what lies behind it.
        self.cache.keep(span, verdict.counts if width > 1 else None)
        longest = int(verdict.counts.max()) if self.may_sync else width
        path = verdict.order[:, :longest]
        if branches:
            self.cache.reorder(span, path)
            features = features.take_along_dim(verdict.order[..., None], dim=1)

        trace = None
        if self.records_traces:
            hidden, logits = (along(each, path, branches) for each in (hidden, logits))
            trace = Trace.of(self.target, features[:, :longest], hidden, logits)
        kept = features[:, :longest] if self.keeps_features else None

        if self.proposer:
            self.proposer.observe(features, chain, self.draft_cache)
        proposal, noise = self._propose(verdict, rows, chain, groups) if propose else (None, None)
        return StepOutputs(verdict, proposal, noise, trace, kept)

    def _verify(
        self, logits: Tensor, nodes: Nodes, rows: RowInputs, span: Span, groups: Groups
    ) -> Verdict:
        """Choose the token after every node, and follow the guesses that match."""
        seen = None
        if any(rule.sampling.repetition_penalty != 1 for rule, _ in groups):
            seen = nodes.seen_at_each(self.seen[span.rows])

        chosen = torch.empty_like(nodes.tokens)
        for rule, own in groups:
            own_logits = logits[own]
            if seen is not None and rule.sampling.repetition_penalty != 1:
                own_logits = penalized(own_logits, seen[own], rule.sampling.repetition_penalty)
            if rule.is_greedy:
                chosen[own] = greedy(own_logits)
            else:
                rng_keys = noise_keys(rows.seeds[own], span.positions[own] + 1)
                chosen[own] = rule.verify(own_logits, nodes.select(own), rng_keys, self.may_sync)

        order, counts = nodes.path(chosen)
        if seen is not None:
            last_node = order.gather(1, counts[:, None] - 1)
            self.seen[span.rows] = seen.take_along_dim(last_node[..., None], dim=1)[:, 0]
        return Verdict(counts, chosen.gather(1, order), order)

    def _propose(
        self, verdict: Verdict, rows: RowInputs, span: Span, groups: Groups
    ) -> tuple[Proposal | None, Tensor | None]:
        """Guess after each row's newest token, and draw the noise that ranks the candidates."""
        if self.proposer is None:
            return None, None
        anchors = rows.anchors + verdict.counts
        tokens = verdict.tokens.gather(1, verdict.counts[:, None] - 1)[:, 0]
        # As in the `dflash` package, a block does not reach past the end of its answer.
        max_guesses = rows.remaining_tokens - verdict.counts
        proposal = self.proposer.propose(tokens, anchors, max_guesses, span, self.draft_cache)

        noise = torch.zeros_like(proposal.candidates, dtype=torch.float64)
        for rule, own in groups:
            if not rule.is_greedy:
                ahead = 1 + torch.arange(self.proposer.guesses, device=self.device)
                rng_keys = noise_keys(rows.seeds[own], anchors[own, None] + ahead)
                noise[own] = gumbel(
                    rule.draft_noise(rng_keys, anchors[own], proposal.candidates[own])
                )
        return proposal, noise

    def _read(self, outputs: StepOutputs, sequences: list[Sequence]) -> list[StepResult]:
        """On a GPU, the one place where the host waits for it."""
        counts = outputs.verdict.counts.tolist()
        tokens = outputs.verdict.tokens.tolist()
        on_host = None
        if outputs.proposal is not None and outputs.noise is not None:
            on_host = outputs.proposal.on_host(), outputs.noise.cpu().numpy()
        traces = None if outputs.trace is None else outputs.trace.on_host()
        features = None if outputs.features is None else outputs.features.cpu()
        results = []
        for row, sequence in enumerate(sequences):
            lattice = None
            if on_host is not None:
                proposal, noise = on_host
                lattice = proposal.lattice(row, noise[row], sequence.rule.draft_sampling)
            count = counts[row]
            trace = None
            if traces is not None:
                trace = Trace(*(each[:, :count] for each in traces)).of_row(row)
            own = None if features is None else features[row, :count].clone()
            results.append(StepResult(tokens[row][:count], lattice, trace, own))
        return results

    def _groups(self, sequences: list[Sequence]) -> Groups:
        rules = [each.rule for each in sequences]
        if rules.count(rules[0]) == len(rules):  # a slice copies no logits
            return [(rules[0], slice(None))]
        rows: dict[Rule, list[int]] = {}
        for row, rule in enumerate(rules):
            rows.setdefault(rule, []).append(row)
        return [(rule, send(torch.tensor(own), self.device)) for rule, own in rows.items()]

    def _on_device(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [send(tensor, self.device) for tensor in tensors]

    def no_grad(self) -> AbstractContextManager[Any]:
        # FSDP keeps tensors between passes, which inference mode would spoil for later ones.
        return torch.no_grad() if self.target.sharded else torch.inference_mode()

    # The caches: one row for each running sequence.

    def can_graph(self, rows: int) -> bool:
        return self.target.uses_graphs and rows <= GRAPHED_ROWS

    def round_capacity(self, rows: int, capacity: int) -> int:
        return round_up(capacity, GRAPHED_CAPACITY) if self.can_graph(rows) else capacity

    def reserve(self, rows: int, capacity: int, keep_content: bool = False) -> None:
        """Make room for this many sequences of this many tokens."""
        if rows <= self.cache.rows and capacity <= self.cache.capacity:
            return
        self.graphs = None
        if not keep_content:
            self.release()  # so that two caches need not fit at once
        with self.no_grad():
            self.cache = self.cache.resized(rows, capacity)
            self.draft_cache = self.draft_cache.resized(rows, self._draft_capacity(capacity))
        self._set_rows(rows)

    def grow(self, rows: int, capacity: int, lengths: list[int]) -> None:
        """Change to lazy caches of this size, and keep so many tokens of each row."""
        self.graphs = None
        if not any(lengths):
            self.release()  # so that two caches need not fit at once
        with self.no_grad():
            self.cache = self.cache.grown(rows, capacity, lengths)
            self.draft_cache = self.draft_cache.grown(rows, self._draft_capacity(capacity), lengths)
        self._set_rows(rows)

    def _draft_capacity(self, capacity: int) -> int:
        """A ring holds the window, and the rejected tokens of the widest pass."""
        if self.proposer is None or self.window is None:
            return capacity
        return min(capacity, self.window + max(MAX_WIDTH, 1 + self.proposer.guesses))

    def _set_rows(self, rows: int) -> None:
        """Graphs start anew, since those that were recorded point into other memory."""
        if self.can_graph(rows):
            self.graphs = Graphs(self.device)
        with self.no_grad():
            seen = self.seen.new_zeros(rows, self.target.shape.vocab_size)
            seen[: len(self.seen)] = self.seen[:rows]
            self.seen = seen

    def move(self, source: int, destination: int, length: int) -> None:
        """Copy the first tokens of a row to another."""
        with self.no_grad():
            self.cache.move(source, destination, length)
            self.draft_cache.move(source, destination, length)
            self.seen[destination] = self.seen[source]

    def swap(self, first: int, second: int, first_length: int, second_length: int) -> None:
        """Exchange two rows, of which the first is still being prefilled."""
        with self.no_grad():
            self.cache.swap(first, second, first_length, second_length)
            self.draft_cache.swap(first, second, first_length, second_length)
            self.seen[first] = self.seen[second]

    def release(self) -> None:
        """Free the caches, unless recorded graphs point into them."""
        if self.graphs is None:
            self.cache, self.draft_cache = self._empty_caches()
            shape = 0, self.target.shape.vocab_size
            self.seen = torch.zeros(shape, dtype=torch.bool, device=self.device)

    def close(self) -> None:
        """Free the graphs and the caches. It can be used again."""
        self.graphs = None
        self.release()

    def _empty_caches(self) -> tuple[KVCache, KVCache]:
        draft_cache = KVCache(0, 0) if self.window is None else RingCache(0, 0)
        return self.target.new_cache(0, 0), draft_cache
