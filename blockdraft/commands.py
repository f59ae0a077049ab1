"""What each command does with its settings, and what it prints."""

import json
import math
import secrets
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from blockdraft.budget import Budget
from blockdraft.config import (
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
    PrepareSettings,
    PromptSettings,
    QuantSettings,
    RunSettings,
    Sampling,
    Speculation,
    TargetSettings,
    TrackSettings,
    TrainSettings,
)
from blockdraft.console import is_main_process, note, printable
from blockdraft.data.example import Skips
from blockdraft.data.preview import preview
from blockdraft.data.sources import STANDARD_LIBRARY, is_remote, read_source
from blockdraft.errors import InputError
from blockdraft.eval.table import print_table
from blockdraft.files import check_writable, write_json
from blockdraft.formats.engines import ENGINES
from blockdraft.formats.export import export_draft
from blockdraft.formats.reading import read_config
from blockdraft.inference.loop import Request
from blockdraft.inference.pair import Pair
from blockdraft.inference.text import Stops
from blockdraft.model.chat import Chat, Refused, read_template
from blockdraft.model.loading import load_tokenizer
from blockdraft.pipeline import evaluate as evaluation
from blockdraft.pipeline.domains import check_mix, stored_folders
from blockdraft.pipeline.estimate import Estimate
from blockdraft.pipeline.job import Job, join_ranks, open_job
from blockdraft.pipeline.parts import plan_parts, prepare_parts
from blockdraft.pipeline.prepare import PrepareStage
from blockdraft.pipeline.run import run_stages
from blockdraft.pipeline.served import measure_server
from blockdraft.pipeline.start import Start
from blockdraft.pipeline.train import TrainStage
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


def load_pair(options: Options, draft: str | None, sharded: bool = False) -> Pair:
    model, prompts = options[TargetSettings], options[PromptSettings]
    return Pair.load(
        draft,
        model.target,
        model.precision,
        prompts.chat_template,
        prompts.template_kwargs,
        sharded,
        options[Speculation].generic,
    )


def run(options: Options, started: float) -> None:
    place, second = options[RunSettings], train_stage(options)
    first = prepare_stage(options, place.data or [str(STANDARD_LIBRARY)])
    budget = Budget(place.minutes or DEFAULT_MINUTES, started)
    with job_for(options, budget) as job:
        report = run_stages(job, first, replace(second, target=first.target))
    if is_main_process():
        print_table(report["domains"])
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


def evaluate(options: Options, started: float) -> None:
    settings = options[EvalSettings]
    if not settings.run and not ((settings.draft or settings.server) and settings.prompts):
        raise InputError(
            "eval needs a draft and prompts. Give --prompts with --draft or --server, or --run."
        )
    if settings.concurrency and not settings.server:
        raise InputError("--concurrency is for a server. Add --server, or use --batch-size.")
    if settings.json:
        check_writable(Path(settings.json).expanduser(), "--json")
    with join_ranks():
        results = (
            measure_server(options, url) if (url := settings.server) else measure_draft(options)
        )
    if is_main_process():
        print_table(results["domains"])
        if settings.json:
            write_json(Path(settings.json).expanduser(), results)


def measure_draft(options: Options) -> dict[str, Any]:
    settings, asked, sampling = options[EvalSettings], options[PromptSettings], options[Sampling]
    model, devices = options[TargetSettings], options[DeviceSettings]
    prompts = evaluation.Prompts.read(options)
    config, origin = read_config(prompts.draft or "")
    if (guesses := settings.draft_tokens or config.block_size - 1) >= config.block_size:
        raise InputError(f"--draft-tokens must be at most {config.block_size - 1} for this draft.")
    if settings.engine:
        sampling = ENGINES[settings.engine].sampling(sampling, config)
    if target := model.target or (origin and origin.target.name):
        Estimate.of_target(target, model.precision, devices, 0).check()
    pair = load_pair(options, prompts.draft, devices.shard_target)
    assert pair.draft is not None
    pair.draft.config = replace(config, block_size=guesses + 1)  # engines shorten the block too
    limit = pair.target.shape.context_limit
    limit = min(limit, asked.max_length or limit)
    stage = evaluation.EvalStage(
        sampling,
        asked.max_new_tokens or DEFAULT_NEW_TOKENS,
        limit,
        settings.timed,
        options[Speculation].tree_nodes,
        settings.engine,
        settings.batch_size,
    )
    domains = prompts.encoded(pair.chat, limit, settings.limit)
    return stage.run(pair.decoder(sampling, chain=True), domains, Budget(None))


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
    limit, count = settings.limit or (math.inf if settings.json else 3), 0
    for each in read_source(settings.source, options[ColumnSettings], raw, Skips()):
        count += 1
        if count <= limit and settings.json:
            tools = {"tools": each.tools} if each.tools else {}
            print(json.dumps({"messages": each.messages, **tools}))
        elif count <= limit:
            print(printable(preview(each, chat, prompts.max_length)))
    note(f"Read {count:,} conversations.")
