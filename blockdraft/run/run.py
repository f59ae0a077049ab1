"""Prepare, train and evaluate in one run folder, within one budget."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.config import DEFAULT_NEW_TOKENS
from blockdraft.console import note
from blockdraft.files import read_json
from blockdraft.formats.card import Card
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.inference.loop import Decoder, pass_seconds
from blockdraft.inference.pair import for_decoding
from blockdraft.inference.rules import rule_for
from blockdraft.run.domains import Domains
from blockdraft.run.evaluate import EvalStage
from blockdraft.run.job import Job
from blockdraft.run.parts import plan_parts, prepare_parts
from blockdraft.run.prepare import PrepareStage
from blockdraft.run.prompts import HELD_OUT, held_out_samples
from blockdraft.run.reports import save_results, with_curves
from blockdraft.run.train import TrainStage
from blockdraft.target.chat import Chat
from blockdraft.target.loading import load_tokenizer
from blockdraft.train import checkpoint

PREPARE_SHARE = 0.64
EVAL_SHARE = 0.04
MOST_EVAL_SECONDS = 600
SPARE_SECONDS = 3  # for saving the draft, and for the process to end


def run_stages(
    job: Job, prepare: PrepareStage, train: TrainStage, show_answers: int
) -> dict[str, Any]:
    """Returns the report."""
    report, found = job.folder / "report.json", checkpoint.latest(job.folder / "checkpoints")
    train.plan(job, prepare.target, found, 0)  # what training would refuse is refused first
    parts = plan_parts(job, prepare, train.mix, train.start)
    earlier = prepare_parts(job, prepare, parts, PREPARE_SHARE)

    folders, names = [str(part.folder) for part in parts], [part.name for part in parts]
    train, domains = replace(train, prepared=folders, names=names), Domains.open(folders)
    target = job.target(prepare.target)
    settings = {
        key: max(manifest.settings[key] for manifest in domains.manifests)
        for key in ("max_new_tokens", "max_length")
    }
    tokens = min(DEFAULT_NEW_TOKENS, settings["max_new_tokens"])
    # At the least, one prompt is decoded on a chain, tuned and plainly.
    eval_seconds = max(
        min(EVAL_SHARE * 60 * (job.budget.minutes or 0), MOST_EVAL_SECONDS),
        3.5 * tokens * pass_seconds(target, 1),
    )
    state = train.run(job, earlier + eval_seconds + SPARE_SECONDS)
    prepared = domains.count("prompts")
    basis = {"steps": state.step, "prepared": prepared, "verify": prepare.sampling.verify}
    stored = ranks.on_main(lambda: report.exists() and read_json(report))
    basis["show_answers"], name = show_answers, job.folder.resolve().name
    if stored and basis.items() <= ({"show_answers": 0} | stored["settings"]).items():
        ranks.on_main(partial(save_results, with_curves(stored, job.folder), name, report))
        return stored

    # What training left over goes to eval, and what it overran comes out of eval.
    eval_seconds = min(2 * eval_seconds, max(job.budget.left() - SPARE_SECONDS, eval_seconds / 2))
    prompts = [sample.prompt for sample in held_out_samples(job.folder)]
    if not prompts:
        note("Nothing was held out, which takes two files or conversations, so eval is skipped.")
    draft = for_decoding(load_draft(str(job.folder / "draft")), target)
    stage = EvalStage(prepare.sampling, tokens, settings["max_length"])
    if show_answers:
        stage = replace(stage, show_answers=show_answers, chat=Chat(load_tokenizer(prepare.target)))
    results = stage.run(
        Decoder(target, rule_for(prepare.sampling), draft),
        {HELD_OUT: prompts} if prompts else {},
        Budget(eval_seconds / 60),
    )
    results["settings"] |= basis
    results["validation"] = state.domains()
    ranks.on_main(partial(add_to_card, job.folder / "draft", results))
    ranks.on_main(lambda: save_results(with_curves(results, job.folder), name, report))
    return results


def add_to_card(draft: Path, results: dict[str, Any]) -> None:
    found = results["domains"].get(HELD_OUT, {}).get("without_loops", {})
    if found.get("acceptance_length"):
        decoded = {key: found[key] for key in ("prompts", "acceptance_length")}
        decoded["temperature"] = results["settings"]["temperature"]
        replace(Card.read(str(draft)), decoded=decoded).write(draft, read_config(str(draft))[0])
