"""What a server's planners have measured and learned, which outlasts a draft's weights."""

from dataclasses import dataclass, field

from blockdraft.config import Sampling
from blockdraft.inference.acceptance_model import AcceptanceModel
from blockdraft.inference.corpus import Corpus
from blockdraft.inference.costs import CostTable, measure_costs
from blockdraft.inference.engine import Engine
from blockdraft.inference.planner import AdaptivePlanner, FixedTreePlanner
from blockdraft.inference.proposer import Proposer
from blockdraft.inference.sequence import Request
from blockdraft.inference.tree import TreeBuilder
from blockdraft.target.adapter import Target

# Each runs code of its own, which a GPU compiles at its first use.
FILTERS = (Sampling(1.0), Sampling(1.0, top_p=0.9), Sampling(1.0, top_k=2))


@dataclass
class Tuning:
    costs: dict[bool, CostTable] = field(default_factory=dict)  # by whether tokens are sampled
    # With a draft and without, by whether there is a corpus:
    acceptance: dict[bool, tuple[AcceptanceModel, AcceptanceModel]] = field(default_factory=dict)

    def measure(self, target: Target, proposer: Proposer | None) -> None:
        """Unless it is done. Costs that were measured with a draft also serve without one."""
        if self.costs and (proposer is None or self.costs[False].block_size > 1):
            return
        for sampling in FILTERS:
            for rows in (1, 2):
                Engine(target, max_batch_size=rows).generate([Request([0], 1, sampling)] * rows)
        self.costs = {
            False: measure_costs(target, proposer, Sampling()),
            True: measure_costs(target, proposer, Sampling(1.0)),
        }

    def planner(self, corpus: Corpus | None) -> AdaptivePlanner:
        """It never stops to measure: filters and penalties count as free."""
        planner = AdaptivePlanner(lambda sampling: self.costs[sampling.temperature > 0])
        planner.builder = self._builder(corpus)
        return planner

    def use_corpus(self, engine: Engine, corpus: Corpus | None) -> None:
        """From the engine's next step on. Any thread may call it, also while sequences run."""
        if isinstance(engine.planner, AdaptivePlanner):
            engine.planner.builder = self._builder(corpus)
        elif isinstance(engine.planner, FixedTreePlanner):
            engine.planner.builder = TreeBuilder(corpus)
        else:
            raise ValueError("An engine that verifies chains has no use for a corpus.")

    def _builder(self, corpus: Corpus | None) -> TreeBuilder:
        builder = TreeBuilder(corpus)
        first = builder.with_draft, builder.without_draft
        learned = self.acceptance.setdefault(corpus is not None, first)
        builder.with_draft, builder.without_draft = learned
        return builder
