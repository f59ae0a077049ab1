"""`forecast`: what speculation could gain on some logs, with no weights loaded."""

from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from blockdraft.commands.evaluation import claim_json
from blockdraft.config import (
    DEFAULT_LENGTH,
    CodeSettings,
    ColumnSettings,
    DraftSettings,
    ForecastSettings,
    GroupSettings,
    Options,
    PromptSettings,
    Sampling,
    TargetSettings,
    defaults_for,
)
from blockdraft.console import note, printable
from blockdraft.draft.config import derive_config, samples_from_anchor, spare_token
from blockdraft.errors import InputError
from blockdraft.eval.prompts import named_sources
from blockdraft.eval.results import SCHEMA_VERSION, is_forecast
from blockdraft.eval.table import print_rows, with_margin
from blockdraft.eval.traffic import Limits, Traffic, count_tokens, read_traffic, traffic_figures
from blockdraft.eval.verdict import LEAST_DRAFT_COST, break_even
from blockdraft.files import write_json
from blockdraft.inference.models import chat_for
from blockdraft.run.advice import Machine, advice, trainable
from blockdraft.run.forecast import rough
from blockdraft.sources.code.request_style import RequestStyle, read_templates
from blockdraft.sources.grouping import refuse_unlabelled
from blockdraft.sources.logged_sampling import LoggedSampling
from blockdraft.sources.reading import is_remote
from blockdraft.target.chat import Chat
from blockdraft.target.loading import (
    default_device,
    is_tokenizer_alone,
    load_shape,
    load_stop_ids,
    pick_dtype,
)

COUNTS = {
    "prompts": "prompts",
    "prompt_tokens": "prompt tokens",
    "answer_tokens": "answer tokens",
    "too_long": "too long",
    "cut_short": "cut short",
}


def forecast(options: Options, started: float) -> None:
    settings = options[ForecastSettings]
    asked = options[PromptSettings]
    target = options[TargetSettings].target
    if not (target and settings.data):
        raise InputError("forecast needs a model and logs. Give --target and --data.")
    json = claim_json(settings.json, is_forecast, "forecast")
    sources = named_sources(settings.data, keeps_clashing=True)
    for source in sources.values():
        is_remote(source)  # refuses a missing path

    chat = chat_for(target, None, asked.chat_template, asked.template_kwargs)
    machine = measure_machine(options, target, chat)
    on_gpu = default_device().type == "cuda"
    defaults = defaults_for(on_gpu)
    max_length = asked.max_length or DEFAULT_LENGTH
    if machine:
        max_length = min(max_length, machine.target.shape.context_limit)
    limits = Limits(max_length, asked.max_new_tokens or defaults.max_new_tokens)
    block_size = options[DraftSettings].block_size or defaults.block_size
    guesses = block_size if samples_from_anchor(options[DraftSettings], on_gpu) else block_size - 1

    domains = read_domains(options, sources, chat, limits)
    count_tokens(domains.values(), chat, load_stop_ids(target, chat.tokenizer), guesses)
    for reason in dict.fromkeys(reason for each in domains.values() for reason in each.refused):
        note(f"Warning: some prompts are left out, as {reason}.")

    def entry(own: list[Traffic]) -> dict[str, Any]:
        cost = machine.cost(trainable(own, limits)) if machine else None
        return {**traffic_figures(own, limits), "cost": cost}

    entries: dict[str, Any] = {name: entry([traffic]) for name, traffic in domains.items()}
    total: Any = entry(list(domains.values()))
    ratio = break_even(machine.config, machine.target.shape) if machine else 1 + LEAST_DRAFT_COST
    data = trainable(domains.values(), limits)
    results = {
        "schema_version": SCHEMA_VERSION,
        "settings": {
            "target": target,
            "block_size": block_size,
            "guesses": guesses,
            "max_length": limits.max_length,
            "max_new_tokens": limits.max_new_tokens,
            "break_even": ratio,
            "device": default_device().type,
        },
        "domains": entries,
        "overall": total,
        "advice": advice(total, entries, limits, data, machine, ratio),
    }
    print_forecast(results)
    if json:
        write_json(json, results)


def measure_machine(options: Options, target: str, chat: Chat) -> Machine | None:
    if is_tokenizer_alone(target):
        note(f"{target} has no config.json, so there are no costs.")
        return None
    device = default_device()
    shape = load_shape(target)
    mask = spare_token(chat.tokenizer, shape.vocab_size)
    config = derive_config(shape, options[DraftSettings], mask, device.type == "cuda")
    dtype = pick_dtype(options[TargetSettings].precision, device)
    return Machine.measure(target, shape, config, device, dtype)


def read_domains(
    options: Options, sources: dict[str, str], chat: Chat, limits: Limits
) -> dict[str, Traffic]:
    field = options[GroupSettings].group_by
    logged = LoggedSampling()
    labels: set[str] = set()
    code = options[CodeSettings]
    style = RequestStyle.of(code, read_templates(code), chat)
    domains = read_traffic(sources, options[ColumnSettings], style, field, logged, labels)
    if field:
        refuse_unlabelled(field, labels)
    if ignored := logged.differences(Sampling(), limits.max_new_tokens):
        note(f"A run would ignore the logged {'; '.join(ignored)}. Give it flags as you serve.")
    return domains


def print_forecast(results: dict[str, Any]) -> None:
    table = Table("domain", box=box.SIMPLE_HEAD, show_edge=False)
    for title in (*COUNTS.values(), "n-gram lookup", "without loops", "prepare", "train"):
        table.add_column(title, justify="right")
    rows = list(results["domains"].items())
    if len(rows) > 1:
        rows.append(("all", results["overall"]))
    for name, row in rows:
        lookups = row["lookup"], row["without_loops"]["lookup"]
        times = ["-", "-"]
        if cost := row["cost"]:
            times = [duration(cost["prepare_minutes"]), duration(cost["train_minutes"])]
        table.add_row(
            Text(printable(name)),
            *(f"{row[key]:,}" for key in COUNTS),
            *(with_margin(each, "acceptance_length", ".2f") for each in lookups),
            *times,
        )
    print_rows(table)
    total = results["overall"]
    lines = [
        f"Lookup is in tokens a pass, with {results['settings']['guesses']} guesses. "
        "Times are rough, for all prompts on one device of this machine."
    ]
    if total["sampled_prompts"] < total["prompts"]:
        lines.append(f"Counts are estimated from {total['sampled_prompts']:,} prompts.")
    print(printable("\n".join([*lines, "", "Advice", *results["advice"]])))


def duration(minutes: float) -> str:
    return f"{rough(minutes)} min" if minutes < 120 else f"{rough(minutes / 60)} h"
