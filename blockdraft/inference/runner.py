"""The model runner: the device's side of a step, and the owner of the KV caches.

A decoding step runs the target on each row's tree, chooses a token at every node, keeps the path of
accepted guesses in the caches, and has the proposer guess again. On a GPU no shape in it depends on
data and nothing waits for the device, so a CUDA graph can hold it. The host then reads the new
tokens and the next guesses together.
"""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockdraft.inference.graphs import Graphs
from blockdraft.inference.prefill import Prefill
from blockdraft.inference.proposer import Lattice, Proposal, Proposer
from blockdraft.inference.sampling import gumbel, noise_keys, penalized
from blockdraft.inference.sequence import Sequence
from blockdraft.inference.tree import Tree, as_nodes
from blockdraft.inference.verification import Nodes, Rule
from blockdraft.target.adapter import Target
from blockdraft.target.cache import KVCache, Span
from blockdraft.target.top import greedy
from blockdraft.target.trace import Trace

GRAPHED_ROWS = 16  # a larger batch hides the launches, and meets too many shapes
GRAPHED_LENGTH = 256  # a graph attends to a multiple of this
GRAPHED_CAPACITY = 1024  # with room to spare, later requests can use the same graphs

Groups = list[tuple[Rule, slice | Tensor]]  # each way of sampling in a batch, and its rows


class RowInputs(NamedTuple):
    """Each [batch]."""

    anchors: Tensor  # positions
    seeds: Tensor
    remaining_tokens: Tensor

    @classmethod
    def of(cls, sequences: list[Sequence]) -> "RowInputs":
        return cls(
            anchors=torch.tensor([each.anchor_position for each in sequences]),
            seeds=torch.tensor([each.request.seed for each in sequences]),
            remaining_tokens=torch.tensor([each.remaining_tokens for each in sequences]),
        )


class Verdict(NamedTuple):
    counts: Tensor  # [batch]: the accepted guesses, and the target's own token after them
    tokens: Tensor  # [batch, width], of which the first `counts` are emitted
    order: Tensor  # [batch, width]: the nodes, with the accepted path first


class StepOutputs(NamedTuple):
    """On the device."""

    verdict: Verdict
    proposal: Proposal | None
    noise: Tensor | None  # [batch, guesses, k]: Gumbel noise for the proposal's candidates
    trace: Trace | None


class StepResult(NamedTuple):
    """For one sequence, on the host."""

    tokens: list[int]
    lattice: Lattice | None
    trace: Trace | None


def round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def padded(rows: list[list[int]], width: int) -> Tensor:
    """Each row repeats its last token, which adds no new one to those that it has seen."""
    return torch.tensor([row + row[-1:] * (width - len(row)) for row in rows])


class ModelRunner:
    def __init__(
        self, target: Target, proposer: Proposer | None = None, trace_taps: tuple[int, ...] = ()
    ) -> None:
        self.target = target
        self.proposer = proposer
        self.device = target.device
        self.records_traces = bool(trace_taps)
        self.taps = proposer.taps if proposer else trace_taps
        self.may_sync = self.device.type == "cpu"  # there, reading a result in mid-step is free
        self.graphs: Graphs | None = None
        self.cache: KVCache
        self.draft_cache: KVCache
        self.seen: Tensor  # [rows, vocabulary]: the tokens so far, for the repetition penalty
        self.release()

    def prefill(self, prefills: list[Prefill], first_row: int, propose: bool) -> list[StepResult]:
        """Into consecutive rows, which hold the cached parts of their prompts already."""
        sequences = [each.sequence for each in prefills]
        prompts = [each.request.prompt for each in sequences]
        groups = self._groups(sequences)
        with self.no_grad():
            logits, features = self._run_prompts(prefills, first_row)

            # From here on it is a decoding step, whose trees are the prompts' last tokens alone.
            rows = RowInputs(*self._on_device(RowInputs.of(sequences)))
            nodes = Nodes(*self._on_device(as_nodes([Tree(each[-1:]) for each in prompts], 1)))
            span = Span.at(first_row, [each.anchor_position for each in sequences], 1, self.device)
            ids = padded(prompts, max(map(len, prompts))).to(self.device)
            self.seen[span.rows].zero_().scatter_(1, ids, True)
            verdict = self._verify(logits, nodes, rows, span, groups)
            proposal, noise = (
                self._propose(verdict, rows, span, groups) if propose else (None, None)
            )
            results = self._read(StepOutputs(verdict, proposal, noise, None), sequences)
            for row, own in enumerate(features):
                results[row] = results[row]._replace(trace=Trace.of(own, logits[row]))
            return results

    def _run_prompts(self, prefills: list[Prefill], first_row: int) -> tuple[Tensor, list[Tensor]]:
        """The logits after each prompt, [batch, 1, vocabulary], and for traces its features."""
        prompts = [each.sequence.request.prompt for each in prefills]
        width = max(each.uncached for each in prefills)
        # A narrower row computes some cached tokens again, and is padded only if it is too short.
        starts = [max(0, len(prompt) - width) for prompt in prompts]
        parts = [prompt[start:] for prompt, start in zip(prompts, starts, strict=True)]
        ids = padded(parts, width).to(self.device)

        recorded = []
        passes = self.target.prefill(ids, first_row, self.cache, self.taps, starts)
        for span, hidden, features in passes:
            last_chunk = hidden
            if self.proposer:
                self.proposer.observe(features, span, self.draft_cache)
            if self.records_traces:
                recorded.append(features.bfloat16())
        # Only a prompt that goes alone has several chunks, so all end in the last one.
        from_end = [len(part) - width - 1 for part in parts]
        logits = self.target.logits(last_chunk[list(range(len(parts))), from_end][:, None])

        whole = []
        for row, computed in enumerate(torch.cat(recorded, dim=1) if recorded else ()):
            source = prefills[row].source
            copied = [source.traces[0].features[: starts[row]]] if source else []
            whole.append(torch.cat([*copied, computed[: len(parts[row])]]))
        return logits, whole

    def decode(
        self, sequences: list[Sequence], trees: list[Tree], width: int, propose: bool
    ) -> list[StepResult]:
        """One tree for each of the first rows, padded to `width` nodes."""
        inputs = [*RowInputs.of(sequences), *as_nodes(trees, width)]
        groups = self._groups(sequences)
        end = max(each.anchor_position for each in sequences) + width
        with self.no_grad():
            # Mixed sampling runs eagerly, or every mix would need a recording of its own.
            if self.graphs is None or len(groups) > 1:
                branches = not all(tree.is_chain for tree in trees)
                outputs = self._decode(end, branches, propose, groups, *self._on_device(inputs))
            else:
                self.graphs.keep_only(sequences[0].rule)
                end = min(round_up(end, GRAPHED_LENGTH), self.cache.capacity)
                branches = width > 2  # two nodes are always a chain
                step = partial(self._decode, end, branches, propose, groups)
                outputs = self.graphs.run((end, propose), step, inputs)
            return self._read(outputs, sequences)

    def _decode(
        self, end: int, branches: bool, propose: bool, groups: Groups, *inputs: Tensor
    ) -> StepOutputs:
        rows = RowInputs(*inputs[: len(RowInputs._fields)])
        nodes = Nodes(*inputs[len(RowInputs._fields) :])
        batch, width = nodes.tokens.shape

        # Nodes lie side by side in the cache. A node's position follows from its depth.
        slots = rows.anchors[:, None] + torch.arange(width, device=self.device)
        chain = Span(slice(0, batch), slots, slots, end)
        span = chain
        if branches:
            positions = rows.anchors[:, None] + nodes.ancestors.sum(dim=-1) - 1
            span = Span(chain.rows, slots, positions, end, nodes.ancestors)

        hidden, features = self.target(nodes.tokens.clamp(min=0), span, self.cache, self.taps)
        logits = self.target.logits(hidden)
        trace = Trace.of(features, logits) if self.records_traces else None
        verdict = self._verify(logits, nodes, rows, span, groups)

        # Put the accepted path first. The next step overwrites what lies behind it.
        self.cache.keep(span, verdict.counts if width > 1 else None)
        if branches:
            longest = int(verdict.counts.max()) if self.may_sync else width
            self.cache.reorder(span, verdict.order[:, :longest])
            features = features.take_along_dim(verdict.order[..., None], dim=1)

        if self.proposer:
            self.proposer.observe(features, chain, self.draft_cache)
        proposal, noise = self._propose(verdict, rows, chain, groups) if propose else (None, None)
        return StepOutputs(verdict, proposal, noise, trace)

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
        arrays = []
        if outputs.proposal is not None and outputs.noise is not None:
            arrays = [tensor.cpu().numpy() for tensor in (*outputs.proposal, outputs.noise)]
        results = []
        for row, sequence in enumerate(sequences):
            lattice = None
            if arrays:
                candidates, scores, others, noise = (array[row] for array in arrays)
                lattice = Lattice(candidates, scores, others, noise, sequence.rule.draft_sampling)
            trace = None if outputs.trace is None else outputs.trace.of_row(row)
            results.append(StepResult(tokens[row][: counts[row]], lattice, trace))
        return results

    def _groups(self, sequences: list[Sequence]) -> Groups:
        rows: dict[Rule, list[int]] = {}
        for row, sequence in enumerate(sequences):
            rows.setdefault(sequence.rule, []).append(row)
        if len(rows) == 1:  # a slice copies no logits
            return [(sequences[0].rule, slice(None))]
        return [(rule, torch.tensor(own, device=self.device)) for rule, own in rows.items()]

    def _on_device(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [tensor.to(self.device) for tensor in tensors]

    def no_grad(self) -> AbstractContextManager[Any]:
        # FSDP keeps tensors between passes, which inference mode would spoil for later ones.
        return torch.no_grad() if self.target.sharded else torch.inference_mode()

    # The caches: one row for each running sequence.

    def can_graph(self, rows: int) -> bool:
        is_fused_on_gpu = self.device.type == "cuda" and self.target.is_fused
        return is_fused_on_gpu and rows <= GRAPHED_ROWS and not self.records_traces

    def round_capacity(self, rows: int, capacity: int) -> int:
        return round_up(capacity, GRAPHED_CAPACITY) if self.can_graph(rows) else capacity

    def reserve(self, rows: int, capacity: int, keep_content: bool = False) -> None:
        """Make room for this many sequences of this many tokens."""
        if rows <= self.cache.rows and capacity <= self.cache.capacity:
            return
        self.graphs = None
        if not keep_content:
            self.release()  # so that two caches need not fit at once
        if self.can_graph(rows):
            self.graphs = Graphs(self.device)
        with self.no_grad():
            self.cache = self.cache.resized(rows, capacity)
            self.draft_cache = self.draft_cache.resized(rows, capacity)
            seen = self.seen.new_zeros(rows, self.target.shape.vocab_size)
            seen[: len(self.seen)] = self.seen[:rows]
            self.seen = seen

    def move(self, source: int, destination: int, length: int) -> None:
        """Copy the first tokens of a row to another."""
        with self.no_grad():
            self.cache.move(source, destination, length)
            self.draft_cache.move(source, destination, length)
            self.seen[destination] = self.seen[source]

    def release(self) -> None:
        """Free the caches, unless recorded graphs point into them."""
        if self.graphs is None:
            self.cache = self.target.new_cache(0, 0)
            self.draft_cache = KVCache(0, 0)
            shape = 0, self.target.shape.vocab_size
            self.seen = torch.zeros(shape, dtype=torch.bool, device=self.device)
