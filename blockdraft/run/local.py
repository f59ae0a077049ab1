"""`eval` in this process: settings to a loaded pair and its results."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from blockdraft.budget import Budget
from blockdraft.config import (
    DEFAULT_NEW_TOKENS,
    ColumnSettings,
    DeviceSettings,
    EvalSettings,
    Options,
    PromptSettings,
    ReportSettings,
    Sampling,
    Selection,
    Speculation,
    TargetSettings,
)
from blockdraft.console import note
from blockdraft.errors import InputError
from blockdraft.formats.engines import ENGINES
from blockdraft.formats.reading import read_config
from blockdraft.inference.pair import Pair
from blockdraft.run.evaluate import EvalStage
from blockdraft.run.memory import Estimate
from blockdraft.run.prompts import Prompts
from blockdraft.run.reports import with_curves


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


def longest(pair: Pair, asked: PromptSettings) -> int:
    limit = pair.target.shape.context_limit
    return min(limit, asked.max_length or limit)


def measure_draft(options: Options) -> dict[str, Any]:
    settings, asked, sampling = options[EvalSettings], options[PromptSettings], options[Sampling]
    model, devices = options[TargetSettings], options[DeviceSettings]
    prompts = Prompts.read(options[Selection], options[ColumnSettings])
    logged = (example.answer for examples in prompts.files.values() for example in examples)
    if settings.estimate and not prompts.held_out and not any(logged):
        raise InputError(
            "--estimate replays answers, and --prompts has none. "
            "Name their column with --answer-column, or remove --estimate."
        )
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
    limit, decoder = longest(pair, asked), pair.decoder(sampling, chain=True)
    stage = EvalStage(
        sampling,
        asked.max_new_tokens or DEFAULT_NEW_TOKENS,
        limit,
        settings.timed,
        options[Speculation].tree_nodes,
        settings.engine,
        settings.batch_size,
        options[ReportSettings].show_answers,
        pair.chat,
    )
    if settings.estimate:
        if sampling.temperature or settings.batch_size or settings.engine:
            note("--estimate replays greedy guesses, whatever the sampling, batch or engine.")
        results = stage.estimate(decoder, prompts.answered(pair.chat, limit, pair.target.stop_ids))
    else:
        results = stage.run(decoder, prompts.encoded(pair.chat, limit), Budget(None))
    folder = Path(prompts.draft or "").expanduser()
    return with_curves(results, folder.parent) if folder.name == "draft" else results
