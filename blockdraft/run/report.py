"""The report stage: decode held-out prompts with the trained draft, in the time that is left."""

from dataclasses import replace
from functools import partial
from typing import Any

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.config import DEFAULT_NEW_TOKENS, ReportSettings, Sampling
from blockdraft.console import note
from blockdraft.data.domains import Domain
from blockdraft.eval.evaluation import Evaluation
from blockdraft.eval.prompts import HELD_OUT
from blockdraft.eval.results import EvalResults, read_results
from blockdraft.formats.card import Card
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.inference.costs import plain_pass_seconds
from blockdraft.inference.models import Models, for_decoding
from blockdraft.report.saving import add_curves, save_results
from blockdraft.run.folder import RunFolder
from blockdraft.run.job import Job
from blockdraft.target.chat import Chat
from blockdraft.target.loading import load_tokenizer
from blockdraft.train.state import TrainState

EVAL_SHARE = 0.04  # of the budget
MOST_EVAL_SECONDS = 600
# What no stage can time beforehand: the last validation, saving, warming up, and the process's end.
SPARE_SHARE = 0.03
MOST_SPARE_SECONDS = 120


class ReportStage:
    def __init__(self, job: Job, domains: list[Domain]) -> None:
        self.job = job
        manifests = [domain.manifest for domain in domains]
        self.prepared = sum(each.counts.get("prompts", 0) for each in manifests)
        self.max_length = max(each.settings["max_length"] for each in manifests)
        longest_answer = max(each.settings["max_new_tokens"] for each in manifests)
        self.max_new_tokens = min(DEFAULT_NEW_TOKENS, longest_answer)

        seconds = 60 * (job.budget.minutes or 0)
        # At the least, one prompt is decoded on a chain, with a tree and plainly.
        least = 3.5 * self.max_new_tokens * plain_pass_seconds(job.target, 1)
        self.eval_seconds = max(least, min(EVAL_SHARE * seconds, MOST_EVAL_SECONDS))
        self.spare_seconds = min(SPARE_SHARE * seconds, MOST_SPARE_SECONDS)

    @property
    def reserved_seconds(self) -> float:
        return self.eval_seconds + self.spare_seconds

    def run(self, state: TrainState) -> EvalResults:
        job = self.job
        basis = {
            "steps": state.step,
            "draft_step": state.best_step,
            "prepared": self.prepared,
            "verify": job.options[Sampling].verify,
            "show_answers": job.options[ReportSettings].show_answers,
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
        prompts = [sample.prompt for sample in ranks.on_main(job.folder.held_out_samples)]
        if not prompts:
            note(
                "Nothing was held out, which takes two files or conversations, so eval is skipped."
            )
        draft = for_decoding(load_draft(str(job.folder.draft)), job.target)
        evaluation = Evaluation(
            Models(job.target, draft, Chat(load_tokenizer(job.plan.target))),
            job.options[Sampling],
            self.max_new_tokens,
            self.max_length,
            show_answers=job.options[ReportSettings].show_answers,
        )
        # What training left over goes to eval, and what it overran comes out of eval.
        left = job.budget.left() - self.spare_seconds
        seconds = min(max(left, self.eval_seconds / 2), 2 * self.eval_seconds)
        return evaluation.decode({HELD_OUT: prompts} if prompts else {}, Budget(seconds / 60))


def current_report(
    folder: RunFolder, basis: dict[str, Any], earlier_step: int
) -> EvalResults | None:
    """The stored one, if it was made from the same draft and data."""
    if not folder.report.exists() or folder.report.stat().st_size == 0:
        return None
    stored = read_results(folder.report)
    # A report that names no step is of the draft that this command found.
    settings = {"draft_step": earlier_step} | stored["settings"]
    return stored if basis.items() <= settings.items() else None


def save_report(folder: RunFolder, results: EvalResults) -> None:
    """Its acceptance length goes into the draft's card too, if it has one."""
    domains: dict[str, Any] = results["domains"]
    figures = domains.get(HELD_OUT, {}).get("without_loops", {})
    card = Card.read(str(folder.draft))
    if card.target and figures.get("acceptance_length"):
        decoded = {
            "prompts": figures["prompts"],
            "acceptance_length": figures["acceptance_length"],
            "temperature": results["settings"]["temperature"],
        }
        if card.decoded != decoded:
            config, _ = read_config(str(folder.draft))
            replace(card, decoded=decoded).write(folder.draft, config)
    add_curves(results, folder.path)
    save_results(results, folder.name, folder.report)
