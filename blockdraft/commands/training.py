"""`run`, `prepare` and `train`: the commands that work in a run folder."""

import shlex

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.config import DEFAULT_MINUTES, Options, RunSettings, TargetSettings
from blockdraft.console import is_main_process, note
from blockdraft.errors import InputError
from blockdraft.eval.table import print_table
from blockdraft.run.job import open_job
from blockdraft.run.prepare import prepare_all
from blockdraft.run.report import ReportStage
from blockdraft.run.train import TrainStage
from blockdraft.sources.reading import STANDARD_LIBRARY

PREPARE_SHARE = 0.55  # of a run's budget


def run(options: Options, started: float) -> None:
    settings = options[RunSettings]
    budget = Budget(settings.minutes or DEFAULT_MINUTES, started)
    with open_job(options, settings.data or [str(STANDARD_LIBRARY)], budget) as job:
        ranks.on_main(job.folder.claim_report)
        training = TrainStage(job)
        training.check_fits(length=0)

        earlier_seconds = prepare_all(job, PREPARE_SHARE)
        domains = job.open_domains()
        reporting = ReportStage(job, domains)
        state = training.run(domains, earlier_seconds + reporting.reserved_seconds)
        results = reporting.run(state)
    if is_main_process():
        print_table(results["domains"])
        note(f"Try it: blockdraft generate --draft {shlex.quote(str(job.folder.draft))} PROMPT")


def prepare(options: Options, started: float) -> None:
    settings = options[RunSettings]
    if not (options[TargetSettings].target or settings.init) or not settings.data:
        raise InputError("prepare needs a model and prompts. Give --target and --data.")
    with open_job(options, settings.data, Budget(settings.minutes, started)) as job:
        prepare_all(job, share=1.0)


def train(options: Options, started: float) -> None:
    settings = options[RunSettings]
    with open_job(options, settings.data or [], Budget(settings.minutes, started)) as job:
        TrainStage(job).run(job.open_domains())
