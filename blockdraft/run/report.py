"""The report stage: replay all held-out answers by domain, and time some in what time is left."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.config import DEFAULT_NEW_TOKENS, ReportSettings, Sampling
from blockdraft.console import note
from blockdraft.data.domains import Domain
from blockdraft.data.labels import Labels
from blockdraft.data.shards import Sample
from blockdraft.eval.answered import Answered
from blockdraft.eval.estimate import MOST_TREE_TOKENS
from blockdraft.eval.evaluation import Evaluation
from blockdraft.eval.prompts import HELD_OUT
from blockdraft.eval.results import EvalResults, read_results
from blockdraft.eval.verdict import judge
from blockdraft.formats.card import Card
from blockdraft.formats.card_page import write_card
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.formats.verdict import Verdict
from blockdraft.inference.costs import plain_pass_seconds
from blockdraft.inference.models import Models, for_decoding
from blockdraft.report.saving import add_curves, draft_settings, save_results
from blockdraft.run.corpus import own_corpus
from blockdraft.run.folder import RunFolder
from blockdraft.run.job import Job
from blockdraft.run.lineage import card_with_history
from blockdraft.sources.example import NO_LABEL
from blockdraft.target.chat import Chat
from blockdraft.target.loading import load_tokenizer
from blockdraft.train.state import TrainState

EVAL_SHARE = 0.04  # of the budget, for timing
MOST_EVAL_SECONDS = 600
# Replaying takes about this long. Past its share of the budget, the run ends late.
PLAIN_PASSES_PER_ANSWER = 8
TREE_SECONDS_PER_TOKEN = 0.001
MOST_REPLAY_SHARE = 0.2
# What no stage can time beforehand: the last validation, saving, warming up, and the process's end.
SPARE_SHARE = 0.03
MOST_SPARE_SECONDS = 120


class ReportStage:
    def __init__(self, job: Job, domains: list[Domain]) -> None:
        self.job = job
        self.domains = domains
        manifests = [domain.manifest for domain in domains]
        self.prepared = sum(each.counts.get("prompts", 0) for each in manifests)
        self.max_length = max(each.settings["max_length"] for each in manifests)
        longest_answer = max(each.settings["max_new_tokens"] for each in manifests)
        self.max_new_tokens = min(DEFAULT_NEW_TOKENS, longest_answer)

        seconds = 60 * (job.budget.minutes or 0)
        self.spare_seconds = min(SPARE_SHARE * seconds, MOST_SPARE_SECONDS)
        if job.flags.has_served_target:  # nothing is timed, so replaying gets that share
            self.eval_seconds = 0.0
            self.replay_seconds = min(EVAL_SHARE * seconds, MOST_EVAL_SECONDS)
            return
        plain_pass = plain_pass_seconds(job.target, 1)
        # At the least, one prompt is decoded on a chain, with two trees and plainly.
        least = 4.5 * self.max_new_tokens * plain_pass
        self.eval_seconds = max(least, min(EVAL_SHARE * seconds, MOST_EVAL_SECONDS))
        held_out = sum(each.counts.get("held_out", 0) for each in manifests)
        tree_tokens = min(held_out * longest_answer, MOST_TREE_TOKENS)
        replaying = held_out * PLAIN_PASSES_PER_ANSWER * plain_pass
        replaying += tree_tokens * TREE_SECONDS_PER_TOKEN
        self.replay_seconds = min(replaying / ranks.count(), MOST_REPLAY_SHARE * seconds)

    @property
    def reserved_seconds(self) -> float:
        return self.replay_seconds + self.eval_seconds + self.spare_seconds

    def run(self, state: TrainState) -> EvalResults:
        job = self.job
        basis = {
            "steps": state.step,
            "draft_step": state.best_step,
            "prepared": self.prepared,
            "verify": job.options[Sampling].verify,
            "show_answers": job.options[ReportSettings].show_answers,
            "group_by": job.flags.group_by,
        }
        earlier_step = job.plan.checkpoint.state.best_step if job.plan.checkpoint else 0
        results = ranks.on_main(partial(current_report, job.folder, basis, earlier_step))
        if results is None:
            results = self._evaluate()
            results["settings"] |= basis
            results["validation"] = state.validation()
        ranks.on_main(partial(save_report, job.folder, results))
        return results

    def _evaluate(self) -> EvalResults:
        job = self.job
        place = str(job.folder.draft)
        held_out = ranks.on_main(
            partial(labelled_held_out, self.domains, self._names, job.flags.group_by)
        )
        if not held_out:
            note(
                "Nothing was held out, which takes two files or conversations, so eval is skipped."
            )
        loaded = load_draft(place)
        named = draft_settings(place, loaded)
        draft = for_decoding(loaded, job.target)
        card = ranks.on_main(partial(card_with_history, place))
        evaluation = Evaluation(
            Models(job.target, draft, Chat(load_tokenizer(job.plan.target)), own_corpus(place)),
            job.options[Sampling],
            self.max_new_tokens,
            self.max_length,
            show_answers=job.options[ReportSettings].show_answers,
            seen=card.seen,
            features=job.features(self.domains, is_read_only=True),  # a finished run stays as it is
        )
        answers = self._answers(evaluation, [sample for _, sample in held_out])

        by_domain: defaultdict[str, list[Answered]] = defaultdict(list)
        for (name, _), answer in zip(held_out, answers, strict=True):
            by_domain[name].append(answer)
        domains = dict(sorted(by_domain.items()))
        # Programs read the total under this name, also where a shared config has `group_by`.
        has_total = answers and (not job.flags.group_by or "group_by" in job.options.from_file)
        if has_total and len(domains) == 1:
            domains = {HELD_OUT: answers}
        settings = evaluation.decoding_settings() | named | {"replayed": True}
        results = evaluation.results(domains, settings)
        if has_total:
            entries: dict[str, Any] = results["domains"]
            results["domains"] = {HELD_OUT: evaluation.entry(answers)} | entries
        add_curves(results, job.folder.path)
        results["verdict"] = judge(results, card).to_json()
        return results

    def _answers(self, evaluation: Evaluation, samples: list[Sample]) -> list[Answered]:
        if self.job.flags.has_served_target:
            return evaluation.replay(HELD_OUT, samples)
        # What training left over goes to eval, and what it overran comes out of eval.
        left = self.job.budget.left() - self.spare_seconds
        seconds = min(max(left, self.eval_seconds / 2), 2 * self.eval_seconds + self.replay_seconds)
        return evaluation.replay_and_time(HELD_OUT, samples, Budget(seconds / 60))

    @property
    def _names(self) -> list[str]:
        return [domain.name for domain in self.job.plan.domains]


def labelled_held_out(
    domains: list[Domain], names: list[str], field: str | None
) -> list[tuple[str, Sample]]:
    """Each answer with its domain in the report: its label, or else its source. They take turns."""
    groups = defaultdict(list)
    for domain, name in zip(domains, names, strict=True):
        labels = Labels.read(domain.folder, field) if field else None
        for sample in domain.newest_first(held_out=True):
            label = labels.of(sample) if labels else NO_LABEL
            is_one_of_several = sample.source or len(domains) > 1 or not field
            if label == NO_LABEL and is_one_of_several:
                label = sample.source or name
            groups[label].append((label, sample))
    return [pair for turn in zip_longest(*groups.values()) for pair in turn if pair]


def current_report(
    folder: RunFolder, basis: dict[str, Any], earlier_step: int
) -> EvalResults | None:
    """The stored one, if it was made from the same draft and data."""
    if not folder.report.exists() or folder.report.stat().st_size == 0:
        return None
    stored = read_results(folder.report)
    # A report that names no step is of the draft that this command found.
    settings = {"draft_step": earlier_step, "group_by": None} | stored["settings"]
    return stored if basis.items() <= settings.items() else None


def save_report(folder: RunFolder, results: EvalResults) -> None:
    """Its verdict and its acceptance length go into the draft's card too, if it has one."""
    card = updated = Card.read(str(folder.draft))
    if "verdict" in results:
        overall = results["overall"]
        decoded = {
            "prompts": overall["prompts"],
            "acceptance_length": overall["acceptance_length"],
            "temperature": results["settings"]["temperature"],
        }
        verdict = Verdict.from_json(results["verdict"])
        updated = replace(card, verdict=verdict, decoded=decoded if verdict.draft else None)
    if card.target and updated != card:
        config, _ = read_config(str(folder.draft))
        write_card(folder.draft, updated, config)
    add_curves(results, folder.path)
    save_results(results, folder.name, folder.report)
