"""The draft and the corpus in service, which change while the target and its prefix cache stay."""

from dataclasses import dataclass, replace

from blockdraft.draft.network import Draft
from blockdraft.inference.corpus import Corpus
from blockdraft.inference.engine import Engine
from blockdraft.inference.models import Models
from blockdraft.inference.prefix_cache import PrefixCache
from blockdraft.serve.scheduler import Scheduler


@dataclass
class LiveModels:
    models: Models
    batch_size: int
    prefix_cache: PrefixCache | None
    nodes: int | None
    trace_taps: tuple[int, ...] = ()

    def engine(self) -> Engine:
        return self.models.serving_engine(
            self.batch_size, self.prefix_cache, self.trace_taps, self.nodes
        )

    def use_corpus(self, corpus: Corpus, scheduler: Scheduler) -> None:
        """From the next step on."""
        self.models = replace(self.models, corpus=corpus)
        self.models.tuning.use_corpus(scheduler.engine, corpus)

    def use_draft(self, draft: Draft, scheduler: Scheduler) -> None:
        """Once no sequence runs, since its context was made by the old weights."""
        self.models = replace(self.models, draft=draft)
        scheduler.replace_engine(self.engine)
