"""`eval`, `check` and `report`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from blockdraft import ranks
from blockdraft.commands.drafts import load_models, refuse_idle_corpus
from blockdraft.commands.served import measure_server
from blockdraft.commands.server_features import load_served_models, takes_features
from blockdraft.config import (
    CHECK_LIMIT,
    DEFAULT_LENGTH,
    DEFAULT_NEW_TOKENS,
    DEFAULT_PAGE,
    ColumnSettings,
    DeviceSettings,
    EvalSettings,
    FeatureSettings,
    Options,
    PageSettings,
    PromptSettings,
    ReportSettings,
    Sampling,
    Selection,
    Speculation,
    TargetSettings,
)
from blockdraft.console import is_main_process, note, printable
from blockdraft.data.capture.connecting import connect
from blockdraft.data.capture.features import ServerFeatures
from blockdraft.errors import InputError
from blockdraft.eval.evaluation import Evaluation, seeded_requests
from blockdraft.eval.lossless import run_checks
from blockdraft.eval.prompts import Prompts, split_name
from blockdraft.eval.results import EvalResults, is_check_results, is_eval_results
from blockdraft.eval.table import print_checks, print_table
from blockdraft.eval.verdict import judge
from blockdraft.files import claim_output, write_json
from blockdraft.formats.card import Card
from blockdraft.formats.engines import ENGINES
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.report.page import unlike_prompts, write_page
from blockdraft.report.saving import (
    add_curves,
    claim_page,
    draft_settings,
    read_drawable,
    save_results,
)
from blockdraft.run.corpus import own_corpus
from blockdraft.run.folder import RunFolder
from blockdraft.run.job import join_ranks
from blockdraft.run.lineage import card_with_history
from blockdraft.run.memory import Estimate


def evaluate(options: Options, started: float) -> None:
    settings = options[EvalSettings]
    selection = options[Selection]
    if not selection.run and not ((selection.draft or settings.server) and selection.prompts):
        raise InputError(
            "eval needs a draft and prompts. Give --draft and --prompts, or --run. "
            "--server can stand for --draft."
        )
    is_served = takes_features(options, settings.estimate)
    if is_served and not (selection.draft or selection.run):
        raise InputError("--estimate needs a local draft. Give --draft or --run.")
    if settings.concurrency and not settings.server:
        raise InputError("--concurrency is for a server. Add --server, or use --batch-size.")
    json = claim_json(selection.json, is_eval_results, "result of eval")
    page = claim_page(settings.html) if settings.html else None
    if json and page and json.resolve() == page.resolve():
        raise InputError(f"--json and --html both name {json}. Give each a file of its own.")

    measured = None if is_served else settings.server
    with join_ranks(), ExitStack() as stack:
        prompts = read_prompts(selection, options)
        if measured:
            results = measure_server(options, measured, prompts)
        else:
            results = measure_draft(options, prompts, stack)
    if is_main_process():
        print_table(results)
        save_results(results, measured or selection.draft or selection.run or "", json, page)


def measure_draft(options: Options, prompts: Prompts, stack: ExitStack) -> EvalResults:
    """The stack closes the server of --features, if there is one."""
    settings = options[EvalSettings]
    sampling = options[Sampling]
    limits = options[PromptSettings]
    devices = options[DeviceSettings]
    allow_pickle = options[TargetSettings].allow_pickle
    assert prompts.draft is not None
    if settings.estimate:
        refuse_unanswered(prompts)
    else:
        refuse_idle_corpus(options, settings.engine)
    config, origin = read_config(prompts.draft, allow_pickle=allow_pickle)
    guesses = settings.draft_tokens or config.guesses
    if guesses > config.guesses:
        raise InputError(f"--draft-tokens must be at most {config.guesses} for this draft.")
    if settings.engine:
        sampling = ENGINES[settings.engine].sampling(sampling, config)

    card = card_with_history(prompts.draft)
    features = None
    if takes_features(options, settings.estimate):
        models = load_served_models(options, prompts.draft)
        taps = config.target_layer_ids
        capture = stack.enter_context(connect(options[FeatureSettings], models.target, taps))
        features = ServerFeatures(capture, taps, options[FeatureSettings])
    else:
        if target := options[TargetSettings].target or (origin and origin.target.name):
            Estimate.of_target(target, options[TargetSettings].precision, devices, 0).check()
        models = load_models(options, prompts.draft, devices.shard_target)
    assert models.draft is not None
    if settings.engine:
        objection = ENGINES[settings.engine].objection(card.pairing(models.draft.config))
        if objection is not None:
            note(f"Warning: {settings.engine} cannot run this draft: {objection}.")
    models.draft.config = models.draft.config.with_guesses(guesses)  # as serving engines shorten it
    default_length = replayed_length([card]) if settings.estimate else None
    max_length = models.max_length(limits.max_length or default_length)
    evaluation = Evaluation(
        models,
        sampling,
        max_new_tokens=limits.max_new_tokens or DEFAULT_NEW_TOKENS,
        max_length=max_length,
        timed=settings.timed,
        tree_nodes=options[Speculation].tree_nodes,
        serving_engine=settings.engine,
        batch_size=settings.batch_size,
        show_answers=options[ReportSettings].show_answers,
        seen=card.seen,
        traffic=prompts.traffic,
        run_corpus=None if models.corpus else own_corpus(prompts.draft),
        features=features,
    )
    if settings.estimate:
        if sampling.temperature or settings.batch_size or settings.engine:
            note("--estimate replays greedy guesses, whatever the sampling, batch or engine.")
        answers = prompts.answered(models.chat, max_length, models.target.stop_ids)
        if features is not None:
            features.check_lengths(answers.values())
        results = evaluation.estimate(answers)
    else:
        prompts.logged.warn_if_ignored(sampling, evaluation.max_new_tokens)
        results = evaluation.decode(prompts.encoded(models.chat, max_length))

    draft = Path(prompts.draft).expanduser()
    if RunFolder(draft.parent).draft == draft:
        add_curves(results, draft.parent)
    stored = load_draft(prompts.draft, allow_pickle=allow_pickle)
    results["settings"] |= draft_settings(prompts.draft, stored)
    results["verdict"] = judge(results, card).to_json()
    warn_of_seen_prompts(results, card)
    return results


def replayed_length(cards: list[Card]) -> int:
    """The default --max-length of --estimate: that of `prepare`, unless a draft trained on more."""
    return max([DEFAULT_LENGTH, *(card.contexts.longest for card in cards if card.contexts)])


def refuse_unanswered(prompts: Prompts) -> None:
    if not prompts.has_answers:
        raise InputError(
            "--estimate replays answers, and --prompts has none. "
            "Name their column with --answer-column, or remove --estimate."
        )


def warn_of_seen_prompts(results: EvalResults, card: Card) -> None:
    domains: dict[str, Any] = results["domains"]
    if card.seen is None:
        note("The draft has no record of its training prompts, so some of these may be among them.")
    elif seen := sum(domain["seen_prompts"] for domain in domains.values()):
        note(
            f"Warning: the draft or an ancestor trained on {seen:,} of these prompts. "
            "The verdict and the figures under `unseen` leave them out."
        )


def check(options: Options, started: float) -> int:
    selection = options[Selection]
    limits = options[PromptSettings]
    if not selection.run and not (selection.draft and selection.prompts):
        raise InputError("check needs a draft and prompts. Give --draft and --prompts, or --run.")
    json = claim_json(selection.json, is_check_results, "result of check")
    if selection.sample is None:
        selection = replace(selection, limit=selection.limit or CHECK_LIMIT)
    prompts = read_prompts(selection, options)

    models = load_models(options, prompts.draft)
    max_length = models.max_length(limits.max_length)
    encoded = [
        ids for domain in prompts.encoded(models.chat, max_length).values() for ids in domain
    ]
    tokens = limits.max_new_tokens or DEFAULT_NEW_TOKENS
    requests = seeded_requests(encoded, options[Sampling], tokens, max_length)
    results = run_checks(models, requests, options[Speculation].tree_nodes)
    print_checks(results)
    if json:
        write_json(json, results)
    return 0 if results["passed"] else 1


def report(options: Options, started: float) -> None:
    settings = options[PageSettings]
    page = claim_page(settings.html or DEFAULT_PAGE)
    drafts = {}
    for entry in settings.results or []:
        name, source = split_name(entry)
        name = source.removesuffix(".json") if name is None else name
        if name in drafts:
            raise InputError(f"Two results are named {name}. Name one as NAME={source}.")
        path = Path(source).expanduser()
        run = RunFolder(path if path.is_dir() else path.parent)
        is_of_run = path in (run.path, run.report)
        if is_of_run and not run.report.exists():
            run.refuse_if_still_learning()
        results = read_drawable(run.report if is_of_run else path)
        if is_of_run:
            add_curves(results, run.path)
        drafts[name] = dict(results)
    if warning := unlike_prompts(drafts):
        note(f"Warning: {warning}")
    write_page(page, drafts)
    print(printable(str(page)))


def claim_json(option: str | None, is_ours: Callable[[Path], bool], kind: str) -> Path | None:
    if not option:
        return None
    path = Path(option).expanduser()
    claim_output(path, "--json", is_ours, kind)
    return path


def read_prompts(selection: Selection, options: Options) -> Prompts:
    """--run gives a draft and held-out prompts. All ranks call this together."""
    if selection.group_by and not selection.prompts:
        raise InputError("--group-by splits a file. Name one with --prompts.")
    held_out = []
    if selection.run:
        run = RunFolder(Path(selection.run).expanduser())
        if not selection.draft:
            ranks.on_main(run.refuse_if_still_learning)
        held_out = ranks.on_main(run.held_out_samples)
        if not held_out and not selection.prompts:
            raise InputError(f"{run.path} holds nothing out. Name files with --prompts.")
        selection = replace(selection, draft=selection.draft or str(run.draft))
    return Prompts.read(selection, options[ColumnSettings], held_out, options[Sampling].seed or 0)
