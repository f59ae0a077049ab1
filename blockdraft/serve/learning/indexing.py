"""The corpus of a server that learns: its newest answers, indexed anew as more come."""

import time
from dataclasses import dataclass
from itertools import chain

from blockdraft.data.domains import Domain
from blockdraft.inference.corpus import Corpus
from blockdraft.run.corpus import MOST_TOKENS, first_texts, newest_answers
from blockdraft.serve.learning.shard_log import ShardLog

TIME_SHARE = 0.1  # at most, since a full corpus takes seconds to index


@dataclass
class Indexer:
    shards: ShardLog
    others: list[Domain]  # of --corpus, whose answers take the room that the served ones leave
    cursor: int = 0  # the manifest's, at the last indexing
    not_before: float = 0.0

    @property
    def is_stale(self) -> bool:
        return self.shards.manifest.cursor != self.cursor

    @property
    def is_due(self) -> bool:
        return self.is_stale and time.monotonic() >= self.not_before

    def index(self) -> Corpus | None:
        """Without the held-out answers, which a trial of new weights must not know."""
        begun = time.thread_time()  # which leaves out its waits for requests
        self.cursor = self.shards.manifest.cursor
        texts = first_texts(chain(self.shards.samples(), newest_answers(self.others)), MOST_TOKENS)
        corpus = Corpus(texts) if texts else None
        self.not_before = time.monotonic() + (time.thread_time() - begun) / TIME_SHARE
        return corpus
