"""The commands, the settings that each takes, and their help.

`config.py` describes each setting once. A command may reword it or state another default.
`sections` puts the two together, for `--help` and for docs/settings.md. The help is laid out
here because a parser would show the stored default, which is mostly None.
"""

import shutil
import textwrap
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from blockdraft import config
from blockdraft.config import REQUIRED, Settings, flag

POSITIONAL = ("prompt", "source", "results")
REPEATED = ("stop",)  # one value a flag, or the list would swallow the prompt
BOUNDS = {"least": "at least", "above": "above", "most": "at most"}
WIDEST_HELP = 100
NARROWEST_HELP = 40

# In the order of the help: what a command is for comes before what it shares with others.
TITLES: dict[type[Settings], str] = {
    config.RunSettings: "Data, time and output",
    config.ForecastSettings: "Logs and output",
    config.InspectSettings: "What to show",
    config.GenerateSettings: "Prompt and draft",
    config.ServeSettings: "Draft, address and limits",
    config.Selection: "Draft and prompts",
    config.EvalSettings: "Measurement",
    config.CompareSettings: "Comparison",
    config.PageSettings: "Results and output",
    config.ExportSettings: "Draft and format",
    config.DoctorSettings: "Output",
    config.TargetSettings: "Target model",
    config.PrepareSettings: "Training answers",
    config.PromptSettings: "Chat template and lengths",
    config.ColumnSettings: "Data columns",
    config.CodeSettings: "Requests made from source code",
    config.Sampling: "Sampling",
    config.Speculation: "Speculative decoding",
    config.DraftSettings: "Draft architecture",
    config.TrainSettings: "Training",
    config.QuantSettings: "Low-precision training",
    config.FeatureSettings: "Hidden states of the target",
    config.DeviceSettings: "Memory",
    config.TrackSettings: "Logging",
    config.GroupSettings: "Domains",
    config.ReportSettings: "HTML report",
}
# What stands for a flag's value, where its type does not say enough.
PLACEHOLDERS = {
    "target": "MODEL",
    "draft": "DRAFT",
    "against": "DRAFT",
    "init": "DRAFT",
    "data": "SOURCE",
    "out": "PATH",
    "run": "FOLDER",
    "corpus": "FOLDER",
    "prompts": "FILE",
    "json": "FILE",
    "html": "FILE",
    "chat_template": "FILE",
    "template_kwargs": "JSON",
    "request_templates": "FILE",
    "system_prompt": "TEXT",
    "server": "URL",
    "stop": "TEXT",
    "host": "ADDRESS",
    "allow_origin": "URL",
}


@dataclass(frozen=True)
class Command:
    summary: str
    details: str
    example: str
    groups: tuple[type[Settings], ...]
    # By a setting's name, where this command differs from what `config.py` says.
    defaults: Mapping[str, str] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)


MODEL = (config.TargetSettings, config.PromptSettings)
FOLDER = (config.RunSettings, config.DeviceSettings, config.DraftSettings, config.FeatureSettings)
TRAIN = (config.TrainSettings, config.QuantSettings, config.TrackSettings)
SOURCES = (config.ColumnSettings, config.CodeSettings)
PREPARE = (*MODEL, *SOURCES, config.Sampling, config.PrepareSettings, *FOLDER)
DECODE = (*MODEL, config.ColumnSettings, config.Sampling, config.Speculation)

PREPARE_DEFAULTS = {
    "chat_template": "the one that --init was trained with, or else the target's",
    "template_kwargs": "those that --init was trained with, if any",
    "max_length": f"{config.DEFAULT_LENGTH}, or the target's context length if that is less",
    "max_new_tokens": config.by_device("max_new_tokens"),
}
TRAINING_PRECISION = (
    "the dtype of the target and of the draft's training; auto is bf16 on a GPU, and keeps the "
    "target in fp32 on a CPU. The formats below bf16 apply only to the draft's matmuls"
)
ESTIMATE_LENGTH = (
    f"the target's context length; with --estimate {config.DEFAULT_LENGTH}, or the draft's "
    "longest training sample if that is longer"
)
ESTIMATE_FEATURES = {
    "features": "server takes the hidden states for --estimate from --server, as giving both of "
    "those does; under any other value the target runs in this process",
    "cache_gb": f"below {config.AHEAD_GB}, the most GB of hidden states that --estimate asks "
    "--server for ahead",
}
UNUSED = "accepted, but has no effect on this command"

COMMANDS = {
    "run": Command(
        summary="prepare, train and evaluate within a time limit",
        details="The target answers your prompts, a draft learns from those answers, and "
        "held-out prompts measure its acceptance and speed. The run folder gets `draft/` and "
        "`report.html`. A run that is continued keeps the lengths, draft shape and "
        "hyperparameters that it began with. If its sources have new records, it spends its "
        "budget again on those, and replaces `draft/` only with a better one.",
        example="blockdraft run --data src/ logs.jsonl --minutes 30 --out runs/mine",
        groups=(*PREPARE, *TRAIN, config.GroupSettings, config.ReportSettings),
        defaults={
            **PREPARE_DEFAULTS,
            "target": f"{config.DEFAULT_TARGET}, or with --init the one that it names",
            "minutes": f"{config.DEFAULT_MINUTES:g}",
            "max_prompts": "as many as fit in --minutes",
            "steps": "as many as fit in --minutes",
        },
        texts={"precision": TRAINING_PRECISION},
    ),
    "forecast": Command(
        summary="tell from logs whether a draft is likely to pay, with no weights loaded",
        details="For each domain it counts the tokens, replays n-gram lookup over the logged "
        "answers, and says what the limits of `run` would skip and how long preparing and "
        "training would take. It ends with advice. A large log is sampled.",
        example="blockdraft forecast --target Qwen/Qwen3-4B --data logs.jsonl --group-by app",
        groups=(
            config.ForecastSettings,
            config.GroupSettings,
            *MODEL,
            *SOURCES,
            config.DraftSettings,
        ),
        defaults={
            **PREPARE_DEFAULTS,
            "target": REQUIRED,
            "chat_template": "the target's",
            "template_kwargs": "none",
        },
        texts={
            "target": "the model that wrote the answers; only its tokenizer and config are read"
        },
    ),
    "inspect": Command(
        summary="show what is read from a source, and which tokens would train",
        details="It loads no weights, so it is a quick test of your data before a run.",
        example="blockdraft inspect logs.jsonl --target Qwen/Qwen3-4B",
        groups=(config.InspectSettings, *MODEL, *SOURCES),
        defaults={
            "target": "none, so no chat template is applied",
            "chat_template": "the target's",
            "template_kwargs": "none",
            "max_length": str(config.DEFAULT_LENGTH),
            "precision": "",
            "max_new_tokens": "",
        },
        texts={
            "target": "the model whose tokenizer and chat template to apply",
            "precision": UNUSED,
            "max_new_tokens": UNUSED,
        },
    ),
    "prepare": Command(
        summary="have the target answer prompts, and store the answers",
        details="This is the first stage of `run`. The answers go to `data/` in the run folder. "
        "The draft's architecture is only recorded, for `train` in the same folder, but "
        "--target-layer-ids also decides which hidden states are cached.",
        example="blockdraft prepare --target Qwen/Qwen3-4B --data logs.jsonl --out runs/mine",
        groups=PREPARE,
        defaults={
            **PREPARE_DEFAULTS,
            "target": "the one that --init names; without --init it is required",
            "data": REQUIRED,
            "init": "none",
            "mix": "equal shares",
            "draft_temperature": "",
        },
        texts={
            "init": "prepare for fine-tuning this draft: take its target, chat template and "
            "target layers",
            "mix": "a weight for each entry of --data: its share of --minutes, --max-prompts and "
            "--cache-gb",
            "draft_temperature": UNUSED,
        },
    ),
    "train": Command(
        summary="train a draft on prepared data",
        details="This is the second stage of `run`. The draft goes to `draft/` in the run folder. "
        "Its shape defaults to any that `prepare` was given in that folder. A run that is "
        "continued keeps the draft shape and hyperparameters that it began with.",
        example="blockdraft train --data runs/mine --steps 2000 --out runs/longer",
        groups=(config.TargetSettings, *FOLDER, *TRAIN),
        defaults={
            "target": "the one that the data was prepared with",
            "data": "the data in --out",
        },
        texts={
            "data": "run folders that hold prepared data",
            "precision": TRAINING_PRECISION,
        },
    ),
    "eval": Command(
        summary="measure a draft's acceptance and speed",
        details="Give --draft and --prompts, or --run; --server can take the place of --draft. "
        "Acceptance length is the tokens produced by each verification pass of the target, so "
        "decoding without a draft scores 1. The main figures are for a single chain of draft "
        "tokens, as in serving engines. The `tuned` ones add token trees and n-gram lookup. "
        "It ends with a verdict: whether to serve the draft, or n-gram lookup instead.",
        example="blockdraft eval --draft runs/mine/draft --prompts logs.jsonl --json results.json",
        groups=(
            config.Selection,
            config.EvalSettings,
            config.ReportSettings,
            *DECODE,
            config.FeatureSettings,
            config.DeviceSettings,
        ),
        defaults={
            "max_length": ESTIMATE_LENGTH,
            "verify": "coupled; --engine turns that into tokenwise",
            "draft_temperature": "that of --temperature, or 0 where --engine drafts greedily",
            "tree_nodes": "the fastest size at each step; a chain with --engine, or with "
            "--verify rejection or tokenwise",
        },
        texts=ESTIMATE_FEATURES,
    ),
    "compare": Command(
        summary="find the better of two drafts, on the same answers",
        details="Both drafts guess greedily along the same answers, without the prompts that "
        "either trained on. Each domain gets the ratio of their acceptance lengths with a paired "
        "95% interval. The winner is the one that is surely ahead over all domains, each weighted "
        "by its count of records.",
        example="blockdraft compare --draft runs/mine/draft --against served --prompts logs.jsonl "
        "--sample 200 --gate",
        groups=(
            config.Selection,
            config.CompareSettings,
            *MODEL,
            config.ColumnSettings,
            config.Sampling,
            config.FeatureSettings,
        ),
        defaults={"max_length": ESTIMATE_LENGTH, "verify": "", "draft_temperature": ""},
        texts={"verify": UNUSED, "draft_temperature": UNUSED, **ESTIMATE_FEATURES},
    ),
    "report": Command(
        summary="draw stored results side by side, as one HTML page",
        details="It reads finished results, and loads no model.",
        example="blockdraft report old=runs/default new=runs/mine --html compare.html",
        groups=(config.PageSettings,),
    ),
    "check": Command(
        summary="test that a draft does not change the target's output",
        details="Give --draft and --prompts, or --run. It decodes with the draft and without, "
        "both greedily and with sampling. The exit status is 1 if a check fails.",
        example="blockdraft check --draft runs/mine/draft --prompts logs.jsonl",
        groups=(config.Selection, *DECODE),
        defaults={
            "limit": str(config.CHECK_LIMIT),
            "temperature": str(config.CHECK_TEMPERATURE),
        },
        texts={"temperature": "the temperature of the checks that sample; 0 means the default"},
    ),
    "generate": Command(
        summary="stream one answer",
        details="Give --draft, or --corpus to speculate by n-gram lookup alone, or --target to "
        "decode plainly.",
        example='blockdraft generate --draft runs/default/draft "Write a binary search."',
        groups=(config.GenerateSettings, *MODEL, config.Sampling, config.Speculation),
        defaults={
            "target": "the one that --draft or --corpus names; without them it is required",
            "seed": "a new one each time",
        },
    ),
    "serve": Command(
        summary="serve the target through the OpenAI API",
        details="It answers /v1/chat/completions and /v1/completions with token trees, n-gram "
        "lookup, predicted outputs and a prefix cache, for one user or a small team on one "
        "device. It needs the extra `serve`. If BLOCKDRAFT_API_KEY is set, clients must send that "
        "key.",
        example="blockdraft serve --draft runs/default/draft --port 8000",
        groups=(config.ServeSettings, *MODEL, config.Speculation),
        defaults={
            "target": f"the one of --learn, --draft or --corpus, or else {config.DEFAULT_TARGET}",
            "max_new_tokens": "the rest of the context",
            "tree_nodes": "the fastest size at each step",
        },
        texts={
            "max_new_tokens": "the most tokens in a chat's answer, if its request sets no limit"
        },
    ),
    "export": Command(
        summary="write a draft for a serving engine, or with quantized weights",
        details="For an engine's format, it also prints the command that serves the draft.",
        example="blockdraft export --draft runs/mine/draft --format vllm --out runs/mine/vllm",
        groups=(config.ExportSettings,),
    ),
    "doctor": Command(
        summary="check each fast path of this machine against its reference",
        details="It downloads nothing and takes a minute or two. For attention, CUDA graphs, "
        "FP8, FP4 and the back ends, it prints what works, how fast, and the fix for what does "
        "not. The exit status is 1 if a path is wrong or fails.",
        example="blockdraft doctor --json doctor.json",
        groups=(config.DoctorSettings,),
    ),
}


@dataclass(frozen=True)
class Entry:
    """One setting, as the user reads of it."""

    name: str  # such as --block-size, or PROMPT
    value: str  # what follows the flag, such as N or {fp8,nvfp4}
    text: str
    default: str  # or REQUIRED; empty if there is nothing to say
    choices: tuple[str, ...] = ()
    bounds: tuple[str, ...] = ()


GENERAL = [
    Entry("--config", "FILE", "a YAML file with any of these flags as keys; flags override it", ""),
    Entry("-h, --help", "", "show this help", ""),
]


def fields_of(command: str) -> dict[str, Field[Any]]:
    """By name. Of two groups with the same name, the first gives the flag."""
    found: dict[str, Field[Any]] = {}
    for group in COMMANDS[command].groups:
        for item in fields(group):
            found.setdefault(item.name, item)
    return found


def item_type(item: Field[Any]) -> Any:
    """The type of a list setting's items, or None."""
    for kind in get_args(item.type):
        if get_origin(kind) is list:
            return get_args(kind)[0]
    return None


def choices_of(kind: Any) -> tuple[str, ...]:
    if get_origin(kind) is Literal:
        return get_args(kind)
    return tuple(choice for part in get_args(kind) for choice in choices_of(part))


def placeholder(item: Field[Any]) -> str:
    """What follows the setting's name on a command line."""
    if item.name in POSITIONAL:
        return "..." if item_type(item) else ""
    if item.type is bool:
        return ""
    kind = item_type(item) or item.type
    if choices := choices_of(kind):
        word = "{" + ",".join(choices) + "}"
    elif kind in (int, int | None):
        word = "N"
    elif kind in (float, float | None):
        word = "X"
    else:
        word = PLACEHOLDERS.get(item.name, "NAME")
    takes_several = item_type(item) and item.name not in REPEATED
    return f"{word} ..." if takes_several else word


def usual_default(item: Field[Any]) -> str:
    if item.name in POSITIONAL:
        return REQUIRED
    if item.default is None:
        return item.metadata["unset"]
    if item.type is bool:
        return "off"
    if item.type is float:
        return f"{item.default:g}"
    return str(item.default)


def describe(item: Field[Any], command: str | None = None) -> Entry:
    """As `command` takes the setting, or else as `config.py` has it."""
    text = item.metadata["help"]
    default = usual_default(item)
    if command is not None:
        text = COMMANDS[command].texts.get(item.name, text)
        default = COMMANDS[command].defaults.get(item.name, default)
    name = item.name.upper() if item.name in POSITIONAL else flag(item.name)
    bounds = [
        f"{word} {item.metadata[key]}" for key, word in BOUNDS.items() if key in item.metadata
    ]
    return Entry(name, placeholder(item), text, default, choices_of(item.type), tuple(bounds))


def sections(command: str) -> dict[type[Settings], list[Field[Any]]]:
    """The command's settings by group, in the order of the help. Each appears once."""
    taken = fields_of(command)
    ordered = sorted(COMMANDS[command].groups, key=list(TITLES).index)
    return {
        group: [item for item in fields(group) if taken[item.name] is item] for group in ordered
    }


def wrapped(text: str, indent: int = 0) -> str:
    columns = shutil.get_terminal_size().columns
    return textwrap.fill(
        text,
        width=max(NARROWEST_HELP, min(columns, WIDEST_HELP)),
        initial_indent=" " * indent,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def entry_help(entry: Entry) -> str:
    text = entry.text
    if entry.default == REQUIRED:
        text += " (required)"
    elif entry.default:
        text += f" (default: {entry.default})"
    heading = f"  {entry.name} {entry.value}".rstrip()
    return f"{heading}\n{wrapped(text, indent=6)}"


def section_help(title: str, entries: list[Entry]) -> str:
    return "\n".join([f"{title}:", *map(entry_help, entries)])


def introduction(command: str) -> str:
    summary = COMMANDS[command].summary
    return f"{summary[0].upper()}{summary[1:]}. {COMMANDS[command].details}"


def command_help(command: str) -> str:
    usage = f"usage: blockdraft {command} [flags]"
    for item in fields_of(command).values():
        if item.name in POSITIONAL:
            usage += f" {item.name.upper()} {placeholder(item)}".rstrip()
    parts = [usage, wrapped(introduction(command))]
    for group, items in sections(command).items():
        parts.append(section_help(TITLES[group], [describe(item, command) for item in items]))
    parts.append(section_help("General", GENERAL))
    parts.append(f"Example:\n  {COMMANDS[command].example}")
    return "\n\n".join(parts)


def overview() -> str:
    purpose = (
        "Train a small draft model for speculative decoding on your own data, so that a large "
        "model, the target, generates faster with the same output."
    )
    commands = [f"  {name:10}{command.summary}" for name, command in COMMANDS.items()]
    parts = [
        "usage: blockdraft COMMAND [--config FILE] [flags]\n       blockdraft --version",
        wrapped(purpose),
        "\n".join(["Commands:", *commands]),
        "`blockdraft COMMAND --help` lists a command's flags and their defaults.",
        f"Example:\n  blockdraft run\n  {COMMANDS['generate'].example}",
    ]
    return "\n\n".join(parts)
