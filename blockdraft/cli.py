"""Arguments in, exit status out."""

import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import Field, fields
from difflib import get_close_matches
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

import yaml
from jsonargparse import ArgumentParser

from blockdraft import config
from blockdraft.config import Options, Settings, flag
from blockdraft.console import printable
from blockdraft.errors import InputError, first_line

MODEL = (config.TargetSettings, config.PromptSettings)
FOLDER = (config.RunSettings, config.DeviceSettings, config.DraftSettings, config.FeatureSettings)
TRAIN = (config.TrainSettings, config.QuantSettings, config.TrackSettings)
PREPARE = (*MODEL, config.ColumnSettings, config.Sampling, config.PrepareSettings, *FOLDER)
DECODE = (*MODEL, config.ColumnSettings, config.Sampling, config.Speculation)
COMMANDS: dict[str, tuple[str, tuple[type[Settings], ...]]] = {
    "run": (
        "prepare, train and evaluate within a time budget",
        (*PREPARE, *TRAIN, config.ReportSettings),
    ),
    "inspect": (
        "show what is read from a source, and which tokens would train",
        (config.InspectSettings, *MODEL, config.ColumnSettings),
    ),
    "prepare": ("have the target answer prompts, and store the answers", PREPARE),
    "train": (
        "train a draft on prepared data",
        (config.TargetSettings, *FOLDER, *TRAIN),
    ),
    "eval": (
        "measure a draft's acceptance and speed",
        (
            config.Selection,
            config.EvalSettings,
            config.ReportSettings,
            *DECODE,
            config.DeviceSettings,
        ),
    ),
    "report": ("draw stored results as one page, and compare drafts", (config.PageSettings,)),
    "check": (
        "test that a draft changes nothing of the target's text",
        (config.Selection, *DECODE),
    ),
    "generate": (
        "stream one answer",
        (config.GenerateSettings, *MODEL, config.Sampling, config.Speculation),
    ),
    "export": ("write a draft for an engine, or with quantized weights", (config.ExportSettings,)),
}
REPEATED = ("stop",)  # one value a flag, or the list would swallow the prompt
POSITIONAL = ("prompt", "source", "results")
USAGE = "\n".join(
    [
        "usage: blockdraft COMMAND [--help] [--config FILE.yaml] [flags]\n",
        *(f"  {name:10}{text}" for name, (text, _) in COMMANDS.items()),
    ]
)


class Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        reason = " ".join(message.split("Errors:")[0].split("Subtypes:")[0].split())[:300]
        raise InputError(f"{reason}. See `{self.prog} --help`.")


def fields_of(command: str) -> dict[str, Field[Any]]:
    found: dict[str, Field[Any]] = {}
    for group in COMMANDS[command][1]:
        found |= {item.name: item for item in fields(group) if item.name not in found}
    return found


def item_type(item: Field[Any]) -> Any:
    """The type of a list setting's items, or None."""
    lists = (kind for kind in get_args(item.type) if get_origin(kind) is list)
    return next((get_args(kind)[0] for kind in lists), None)


def make_parser(command: str, positionals: bool = True) -> Parser:
    parser = Parser(prog=f"blockdraft {command}", description=COMMANDS[command][0])
    parser.add_argument("--config", help="a YAML file of these settings; flags override it")
    for name, item in fields_of(command).items():
        options: dict[str, Any] = {"type": item.type, "default": item.default}
        if name in POSITIONAL:
            if positionals:
                options = {"nargs": "+"} if item_type(item) else {}
                parser.add_argument(
                    name, metavar=name.upper(), help=item.metadata["help"], **options
                )
            continue
        if item.type is bool:
            options = {"action": "store_true"}
        elif name in REPEATED and positionals:
            options = {"type": str, "action": "append"}
        elif item_type(item):
            options = {"type": item_type(item), "nargs": "+"}
        elif item.type == str | None:  # as typed: a folder may be called 2024, or null
            options = {"type": str}
        parser.add_argument(flag(name), help=item.metadata["help"], **options)
    return parser


def read_config(path: str, command: str) -> dict[str, Any]:
    """The command's settings in a YAML file. Those of other commands may stand in it too."""
    try:
        stored = yaml.safe_load(Path(path).expanduser().read_bytes()) or {}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path} line {mark.line + 1}" if mark else path
        raise InputError(f"{where} is not valid YAML: {first_line(error)}. Fix it.") from error
    if not isinstance(stored, dict):
        raise InputError(f"{path} holds no settings. Write one `key: value` on each line.")
    known = {name for each in COMMANDS for name in fields_of(each)} - set(POSITIONAL)
    own, values = fields_of(command), {}
    for key, value in stored.items():
        name = str(key).replace("-", "_")
        if name not in known:
            close = get_close_matches(name.lower(), known, 1)
            fix = f"Did you mean {close[0]}?" if close else "Keys are the flags that --help lists."
            raise InputError(f"{path} has the unknown key {key}. {fix}")
        if name in own and value is not None:
            is_single = item_type(own[name]) and not isinstance(value, list)
            values[name] = [value] if is_single else value
    try:
        checked = make_parser(command, positionals=False).parse_object(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return {name: checked[name] for name in values}


def parse(command: str, arguments: Sequence[str]) -> Options:
    parser = make_parser(command)
    values = parser.parse_args(arguments)
    if values.config is not None:
        stored = read_config(values.config, command)
        if command == "eval" and any(values[key] or key in stored for key in ("draft", "run")):
            # In a file that commands share, these are for prepare.
            stored = {k: v for k, v in stored.items() if k not in ("server", "batch_size")}
        parser.set_defaults({k: v for k, v in stored.items() if not (k in REPEATED and values[k])})
        values = parser.parse_args(arguments)
    return Options(
        group(**{item.name: values[item.name] for item in fields(group)})
        for group in COMMANDS[command][1]
    )


def version() -> str:
    try:
        return metadata.version("blockdraft")
    except metadata.PackageNotFoundError as error:
        raise InputError("This copy is not installed, so it has no version. Install it.") from error


def dispatch(arguments: Sequence[str], started: float) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    if arguments[:1] == ["--version"]:
        print(f"blockdraft {version()}")
        return 0
    if not arguments or arguments[0] not in COMMANDS:
        raise InputError(f"Name one of these commands: {', '.join(COMMANDS)}.")
    options = parse(arguments[0], arguments[1:])

    # torch warns of torchao's enums whenever transformers imports it.
    logging.getLogger("torch.utils._pytree").addFilter(lambda r: "Enum" not in r.getMessage())
    # Only now, so that help and mistakes in flags do not wait for torch.
    from transformers.utils.logging import disable_progress_bar

    from blockdraft import commands

    disable_progress_bar()
    command = getattr(commands, "evaluate" if arguments[0] == "eval" else arguments[0])
    return command(options, started) or 0


def main(arguments: Sequence[str] | None = None) -> int:
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return dispatch(sys.argv[1:] if arguments is None else list(arguments), time.monotonic())
    except InputError as error:
        print(f"blockdraft: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(
            f"blockdraft: {printable(str(error))}. Repeat the command once it is fixed.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("blockdraft: Interrupted. Repeat the command to continue.", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, earlier)
