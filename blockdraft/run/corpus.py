"""A run's training answers as the corpus that `--corpus` names."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from blockdraft.console import note
from blockdraft.data.domains import Domain
from blockdraft.data.shards import Sample
from blockdraft.errors import InputError
from blockdraft.inference.corpus import LONGEST_MATCH, Corpus, Text
from blockdraft.inference.models import RunCorpus
from blockdraft.run.folder import RunFolder

MOST_TOKENS = 2_000_000  # which bounds the memory and the time that indexing takes


def read_corpus(name: str) -> RunCorpus:
    """Of all domains that the run trains on, and without their held-out answers."""
    domains = open_domains(name)
    texts = first_texts(newest_answers(domains), MOST_TOKENS)
    if not texts:
        raise InputError(f"{name} has no training answers. Give --corpus a run with more data.")
    stored = sum(len(domain.samples()) for domain in domains)
    if len(texts) < stored:
        note(
            f"--corpus takes at most {MOST_TOKENS:,} tokens, "
            f"so it uses {len(texts):,} of the {stored:,} answers."
        )
    return RunCorpus(name, domains[0].manifest.origin, Corpus(texts))


def open_domains(name: str) -> list[Domain]:
    run = RunFolder(Path(name).expanduser())
    domains = []
    for place in run.trained_on():
        domain = Domain.find(place)
        if domain is None:
            raise InputError(
                f"{place} holds no prepared data. "
                "Give --corpus a folder of `blockdraft run` or `prepare`, with all of its data."
            )
        domain.manifest.check_shards(domain.folder)
        domains.append(domain)
    return domains


def newest_answers(domains: list[Domain]) -> Iterator[Sample]:
    """Those that train. The domains take turns."""
    turns = zip_longest(*(domain.newest_first() for domain in domains))
    return (sample for turn in turns for sample in turn if sample)


def first_texts(samples: Iterable[Sample], most_tokens: int) -> list[Text]:
    """As many answers as fit, each after as much of its prompt as a match can reach."""
    texts = []
    tokens = 0
    for sample in samples:
        skipped = max(0, sample.start - LONGEST_MATCH)
        ids = sample.ids[skipped:].numpy().copy()  # a view would keep the whole prompt in memory
        tokens += len(ids)
        if tokens > most_tokens:
            break
        texts.append(Text(ids, sample.start - skipped))
    return texts


def own_corpus(draft: str) -> Corpus | None:
    """Of the run that keeps this draft, for the baselines."""
    run = RunFolder.of_draft(draft)
    if run is None:
        return None
    try:
        return read_corpus(str(run.path)).ngrams
    except InputError as error:
        note(f"The baselines have no corpus, since the run's data cannot be read: {error}")
        return None
