"""Prepare, train and evaluate in one run folder, within one budget."""

from functools import partial
from typing import Any

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.config import DEFAULT_NEW_TOKENS
from blockdraft.console import note
from blockdraft.data.shards import Manifest
from blockdraft.files import read_json, write_json
from blockdraft.formats.dflash import load_draft
from blockdraft.inference.loop import Decoder, pass_seconds
from blockdraft.inference.pair import for_decoding
from blockdraft.inference.rules import rule_for
from blockdraft.pipeline.evaluate import HELD_OUT, EvalStage, held_out_prompts
from blockdraft.pipeline.job import Job
from blockdraft.pipeline.prepare import PrepareStage
from blockdraft.pipeline.train import TrainStage
from blockdraft.train import checkpoint

PREPARE_SHARE = 0.56
EVAL_SHARE = 0.04
MOST_EVAL_SECONDS = 600
SPARE_SECONDS = 3  # for saving the draft, and for the process to end


def run_stages(job: Job, prepare: PrepareStage, train: TrainStage) -> dict[str, Any]:
    """Returns the report."""
    data, report = job.folder / "data", job.folder / "report.json"
    begun = Manifest.agreed_if_any(data)
    earlier = begun.seconds if begun else 0
    found = checkpoint.latest(job.folder / "checkpoints")
    train.plan(job, prepare.target, found, 0)  # what training would refuse is refused first
    prepare.run(job, PREPARE_SHARE)

    target, manifest = job.target(prepare.target), Manifest.agreed(data)
    settings = manifest.settings
    tokens = min(DEFAULT_NEW_TOKENS, settings["max_new_tokens"])
    # At the least, one prompt is decoded on a chain, tuned and plainly.
    eval_seconds = max(
        min(EVAL_SHARE * 60 * (job.budget.minutes or 0), MOST_EVAL_SECONDS),
        3.5 * tokens * pass_seconds(target, 1),
    )
    steps = train.run(job, earlier + eval_seconds + SPARE_SECONDS)
    prepared = manifest.counts["prompts"]
    basis = {"steps": steps, "prepared": prepared, "verify": prepare.sampling.verify}
    stored = ranks.on_main(lambda: report.exists() and read_json(report))
    if stored and basis.items() <= stored["settings"].items():
        return stored

    # What training left over goes to eval, and what it overran comes out of eval.
    eval_seconds = min(2 * eval_seconds, max(job.budget.left() - SPARE_SECONDS, eval_seconds / 2))
    prompts = held_out_prompts(job.folder)
    if not prompts:
        note("Nothing was held out, which takes two files or conversations, so eval is skipped.")
    draft = for_decoding(load_draft(str(job.folder / "draft")), target)
    results = EvalStage(prepare.sampling, tokens, settings["max_length"]).run(
        Decoder(target, rule_for(prepare.sampling), draft),
        {HELD_OUT: prompts} if prompts else {},
        Budget(eval_seconds / 60),
    )
    results["settings"] |= basis
    ranks.on_main(partial(write_json, report, results))
    return results
