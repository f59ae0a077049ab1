"""`run`, `prepare` and `train`: the commands that work in a run folder."""

import shlex
from functools import partial

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.config import DEFAULT_MINUTES, Options, RunSettings, TargetSettings
from blockdraft.console import is_main_process, note
from blockdraft.errors import InputError
from blockdraft.eval.table import print_table
from blockdraft.formats.engines import as_argument
from blockdraft.run.forecast import Forecast
from blockdraft.run.job import open_job
from blockdraft.run.prepare import prepare_all
from blockdraft.run.report import ReportStage
from blockdraft.run.train import TrainStage
from blockdraft.sources.code.request_style import STANDARD_LIBRARY

# Of a run's budget. On a GPU, each visit to an answer in training costs about as much as making it.
PREPARE_SHARE = {"cpu": 0.55, "cuda": 0.2}


def run(options: Options, started: float) -> None:
    settings = options[RunSettings]
    budget = Budget(settings.minutes or DEFAULT_MINUTES, started)
    with open_job(options, settings.data or [str(STANDARD_LIBRARY)], budget) as job:
        ranks.on_main(job.folder.claim_report)
        training = TrainStage(job)
        training.check_fits(length=0)

        share = PREPARE_SHARE[job.accelerator.device.type]
        ranks.on_main(partial(Forecast(job).before_preparing, share))
        earlier_seconds = prepare_all(job, share)
        domains = job.open_domains()
        reporting = ReportStage(job, domains)
        state = training.run(domains, earlier_seconds + reporting.reserved_seconds)
        results = reporting.run(state)
    if is_main_process():
        print_table(results)
        draft = shlex.quote(as_argument(str(job.folder.draft)))
        if job.flags.has_served_target:
            note(f"To serve it: blockdraft export --draft {draft} --format vllm --out FOLDER")
        else:
            note(f"Try it: blockdraft generate --draft {draft} PROMPT")


def prepare(options: Options, started: float) -> None:
    settings = options[RunSettings]
    if not (options[TargetSettings].target or settings.init) or not settings.data:
        raise InputError("prepare needs a model and prompts. Give --target and --data.")
    with open_job(options, settings.data, Budget(settings.minutes, started)) as job:
        ranks.on_main(partial(Forecast(job).before_preparing, share=1.0))
        prepare_all(job, share=1.0)


def train(options: Options, started: float) -> None:
    settings = options[RunSettings]
    with open_job(options, settings.data or [], Budget(settings.minutes, started)) as job:
        TrainStage(job).run(job.open_domains())
