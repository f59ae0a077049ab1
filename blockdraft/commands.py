"""What each command does with its settings, and what it prints."""

import json
import math
import secrets
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from blockdraft.budget import Budget
from blockdraft.config import (
    DEFAULT_LENGTH,
    DEFAULT_MINUTES,
    DEFAULT_NEW_TOKENS,
    DEFAULT_TARGET,
    ColumnSettings,
    DeviceSettings,
    DraftSettings,
    EvalSettings,
    ExportSettings,
    FeatureSettings,
    GenerateSettings,
    InspectSettings,
    Options,
    PageSettings,
    PrepareSettings,
    PromptSettings,
    QuantSettings,
    ReportSettings,
    RunSettings,
    Sampling,
    Selection,
    Speculation,
    TargetSettings,
    TrackSettings,
    TrainSettings,
)
from blockdraft.console import is_main_process, note, printable
from blockdraft.data.preview import preview
from blockdraft.errors import InputError
from blockdraft.eval.table import print_checks, print_table
from blockdraft.files import check_writable, write_json
from blockdraft.formats.export import export_draft
from blockdraft.inference.loop import Request
from blockdraft.inference.text import Stops
from blockdraft.run.check import check_draft
from blockdraft.run.domains import check_mix, stored_folders
from blockdraft.run.job import Job, join_ranks, open_job
from blockdraft.run.local import load_pair, measure_draft
from blockdraft.run.parts import plan_parts, prepare_parts
from blockdraft.run.prepare import PrepareStage
from blockdraft.run.reports import check_page, compare, save_results
from blockdraft.run.run import run_stages
from blockdraft.run.served import measure_server
from blockdraft.run.start import Start
from blockdraft.run.train import TrainStage
from blockdraft.sources.example import Skips
from blockdraft.sources.reading import STANDARD_LIBRARY, is_remote, read_source
from blockdraft.target.chat import Chat, Refused, read_template
from blockdraft.target.loading import load_tokenizer
from blockdraft.train import checkpoint


def start_of(options: Options) -> Start | None:
    place = options[RunSettings]
    return None if place.init is None else Start.read(place.init, place.out)


def prepare_stage(options: Options, sources: list[str]) -> PrepareStage:
    start = start_of(options)
    target = options[TargetSettings].target or (start.target() if start else DEFAULT_TARGET)
    check_mix(options[RunSettings].mix, len(sources))
    for source in sources:
        is_remote(source)  # refuses a missing path before a run folder is made
    return PrepareStage(
        target,
        sources,
        options[ColumnSettings],
        options[PromptSettings],
        options[Sampling],
        options[PrepareSettings],
        options[FeatureSettings],
        options[DraftSettings],
        start,
    )


def train_stage(options: Options) -> TrainStage:
    place = options[RunSettings]
    return TrainStage(
        options[TargetSettings].target,
        place.data,
        options[DraftSettings],
        options[TrainSettings],
        options[QuantSettings],
        options[FeatureSettings],
        options[TrackSettings],
        start_of(options),
        place.mix,
    )


def job_for(options: Options, budget: Budget) -> AbstractContextManager[Job]:
    out, precision = options[RunSettings].out, options[TargetSettings].precision
    return open_job(out, precision, options[DeviceSettings], budget)


def run(options: Options, started: float) -> None:
    place, second = options[RunSettings], train_stage(options)
    first = prepare_stage(options, place.data or [str(STANDARD_LIBRARY)])
    budget = Budget(place.minutes or DEFAULT_MINUTES, started)
    shown = options[ReportSettings].show_answers
    with job_for(options, budget) as job:
        results = run_stages(job, first, replace(second, target=first.target), shown)
    if is_main_process():
        print_table(results["domains"])
        note(f"Try it: blockdraft generate --draft {job.folder / 'draft'} PROMPT")


def prepare(options: Options, started: float) -> None:
    model, place = options[TargetSettings], options[RunSettings]
    if not (model.target or place.init) or not place.data:
        raise InputError("prepare needs a model and prompts. Give --target and --data.")
    stage = prepare_stage(options, place.data)
    with job_for(options, Budget(place.minutes, started)) as job:
        prepare_parts(job, stage, plan_parts(job, stage, place.mix, stage.start), 1.0)


def train(options: Options, started: float) -> None:
    place, stage = options[RunSettings], train_stage(options)
    with job_for(options, Budget(place.minutes, started)) as job:
        # One config file serves all commands, so `data` may repeat the sources of an earlier one.
        recorded = job.recorded()
        earlier = recorded.get("domains") or recorded.get("prepare", {})
        if earlier and place.data in (None, earlier["data"]):
            stage = replace(stage, prepared=None)
            if "folders" in earlier and not checkpoint.latest(job.folder / "checkpoints"):
                stage = replace(stage, prepared=stored_folders(job.folder, earlier["folders"]))
        stage.run(job)


def json_path(selection: Selection) -> Path | None:
    if not selection.json:
        return None
    check_writable(path := Path(selection.json).expanduser(), "--json")
    return path


def evaluate(options: Options, started: float) -> None:
    settings, chosen = options[EvalSettings], options[Selection]
    if not chosen.run and not ((chosen.draft or settings.server) and chosen.prompts):
        raise InputError(
            "eval needs a draft and prompts. Give --draft and --prompts, or --run. "
            "--server can stand for --draft."
        )
    if settings.concurrency and not settings.server:
        raise InputError("--concurrency is for a server. Add --server, or use --batch-size.")
    stored, page = json_path(chosen), check_page(settings.html) if settings.html else None
    with join_ranks():
        url = settings.server
        results = measure_server(options, url) if url else measure_draft(options)
    if is_main_process():
        print_table(results["domains"])
        save_results(results, url or chosen.draft or chosen.run or "", stored, page)


def report(options: Options, started: float) -> None:
    settings = options[PageSettings]
    compare(settings.results or [], page := check_page(settings.html or "report.html"))
    print(printable(str(page)))


def check(options: Options, started: float) -> int:
    chosen = options[Selection]
    if not chosen.run and not (chosen.draft and chosen.prompts):
        raise InputError("check needs a draft and prompts. Give --draft and --prompts, or --run.")
    if (stored := json_path(chosen)) and stored.is_file() and b'"domains"' in stored.read_bytes():
        raise InputError(f"{stored} holds eval results. Give --json another file.")
    results = check_draft(options)
    print_checks(results)
    if stored:
        write_json(stored, results)
    return 0 if results["passed"] else 1


def generate(options: Options, started: float) -> None:
    settings, sampling, prompts = (
        options[GenerateSettings],
        options[Sampling],
        options[PromptSettings],
    )
    pair = load_pair(options, settings.draft)
    decoder = pair.decoder(sampling, options[Speculation].tree_nodes, settings.chain)
    stops = Stops(pair.chat, settings.stop or [])
    try:
        ids = pair.encode(settings.prompt)
    except Refused as error:
        raise InputError(f"Cannot answer the prompt: {error}.") from error
    tokens = prompts.max_new_tokens or DEFAULT_NEW_TOKENS
    if prompts.max_length is not None:
        tokens = min(tokens, prompts.max_length - len(ids))
        if tokens < 1:
            raise InputError(f"The prompt has {len(ids)} tokens. Raise --max-length above that.")
    seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
    for piece in stops.stream(decoder.updates([Request(ids, tokens, seed, stops)])):
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()


def export(options: Options, started: float) -> None:
    settings = options[ExportSettings]
    if not (settings.draft and settings.format and settings.out):
        raise InputError("export needs --draft, --format and --out. Give all three.")
    out, shown = Path(settings.out).expanduser(), printable(settings.out)
    size, command, sizes = export_draft(settings.draft, settings.format, out, settings.target)
    if sizes is None:
        print(f"{shown} holds the draft in {size / 1e6:.4g} MB. Serve it with:")
        print(printable(command or ""))
        return
    print(
        f"{shown} holds {sizes.layers} layers in {settings.format}: "
        f"weights only, with activations unquantized. They take {sizes.packed / 1e6:.3g} MB, "
        f"{sizes.in_bf16 / sizes.packed:.2f} times less than in bf16. "
        f"The rest is in bf16, and the whole file takes {size / 1e6:.4g} MB."
    )


def inspect(options: Options, started: float) -> None:
    settings, target = options[InspectSettings], options[TargetSettings].target
    prompts, chat = options[PromptSettings], None
    if target:
        template = read_template(prompts.chat_template)
        chat = Chat(load_tokenizer(target), template, prompts.template_kwargs)
    raw = chat is not None and chat.is_raw
    limit, skips = settings.limit or (math.inf if settings.json else 3), Skips()
    count = cut = 0
    for each in read_source(settings.source, options[ColumnSettings], raw, skips):
        count, cut = count + 1, cut + each.cut
        if count <= limit and settings.json:
            extras = {"tools": each.tools, "chat_template_kwargs": each.variables}
            print(json.dumps({"messages": each.messages} | {k: v for k, v in extras.items() if v}))
        elif count <= limit:
            print(printable(preview(each, chat, prompts.max_length or DEFAULT_LENGTH)))
    note(skips.summary(f"{count:,} conversations, {cut:,} of them cut short by their server"))
