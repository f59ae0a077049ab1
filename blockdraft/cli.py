"""Arguments in, exit status out."""

import logging
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import Field, fields
from difflib import get_close_matches
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, Namespace

from blockdraft.config import Options, flag
from blockdraft.console import note, printable
from blockdraft.errors import InputError, first_line
from blockdraft.usage import (
    COMMANDS,
    POSITIONAL,
    REPEATED,
    command_help,
    fields_of,
    item_type,
    overview,
)


class Parser(ArgumentParser):
    def __init__(self, command: str) -> None:
        super().__init__(prog=f"blockdraft {command}")
        self.command = command

    def print_help(self, file: Any = None) -> None:
        print(command_help(self.command), file=file)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # After these words jsonargparse lists every type that it tried.
        summary = message.partition("Errors:")[0].partition("Subtypes:")[0]
        reason = " ".join(summary.split())[:300]
        raise InputError(f"{reason}. See `{self.prog} --help`.")


def flag_options(item: Field[Any], for_file: bool) -> dict[str, Any]:
    if item.type is bool:
        return {"action": "store_true"}
    if item.name in REPEATED and not for_file:
        return {"type": str, "action": "append"}
    if item_type(item):
        return {"type": item_type(item), "nargs": "+"}
    if item.type == str | None:  # as typed: a folder may be called 2024, or null
        return {"type": str}
    return {"type": item.type, "default": item.default}


def make_parser(command: str, for_file: bool = False) -> Parser:
    """For the command line, or for a config file, which has lists and no positional arguments."""
    parser = Parser(command)
    parser.add_argument("--config")
    for name, item in fields_of(command).items():
        if name not in POSITIONAL:
            parser.add_argument(flag(name), **flag_options(item, for_file))
        elif not for_file:
            options: dict[str, Any] = {"nargs": "+"} if item_type(item) else {}
            parser.add_argument(name, metavar=name.upper(), **options)
    return parser


def read_yaml(path: str) -> dict[Any, Any]:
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
    return stored


def read_config(path: str, command: str) -> dict[str, Any]:
    """The command's settings in a YAML file. Those of other commands may stand in it too."""
    known = {name for each in COMMANDS for name in fields_of(each)} - set(POSITIONAL)
    own = fields_of(command)
    values = {}
    for key, value in read_yaml(path).items():
        name = str(key).replace("-", "_")
        if name not in known:
            close = get_close_matches(name.lower(), known, 1)
            fix = f"Did you mean {close[0]}?" if close else "Keys are the flags that --help lists."
            raise InputError(f"{path} has the unknown key {key}. {fix}")
        if name in own and value is not None:
            is_single = item_type(own[name]) and not isinstance(value, list)
            values[name] = [value] if is_single else value
    try:
        checked = make_parser(command, for_file=True).parse_object(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return {name: checked[name] for name in values}


def file_defaults(command: str, flags: Namespace, arguments: Sequence[str]) -> dict[str, Any]:
    """The settings of --config that apply beside these flags."""
    stored = read_config(flags.config, command)
    # In a file that commands share, the server and the batch size are for prepare.
    is_local = command == "eval" and any(flags[key] or key in stored for key in ("draft", "run"))
    if is_local:
        stored.pop("batch_size", None)
    has_flag = any(argument.partition("=")[0] == "--features" for argument in arguments)
    features = flags.features if has_flag else stored.get("features")
    is_estimate = bool(flags.get("estimate") or stored.get("estimate"))
    reads_server = features == "server" and (command == "train" or is_estimate)
    if (is_local or command in ("train", "compare")) and not reads_server:
        stored.pop("server", None)
    if command in ("eval", "compare") and not reads_server:
        stored.pop("features", None)
    for name in REPEATED:
        if name in stored and flags[name]:
            del stored[name]  # or the flags would add to the file's list
    return stored


def check_repeats(command: str, arguments: Sequence[str]) -> None:
    """Of a flag that is given twice, the last value counts, so that a script's can be replaced."""
    own = fields_of(command)
    flags = {"--config", *(flag(name) for name in own if own[name].type is not bool)}
    flags -= {flag(name) for name in REPEATED}
    lists = {flag(name) for name in own if item_type(own[name])}
    values: defaultdict[str, list[list[str]]] = defaultdict(list)
    name = ""  # the latest flag
    words: list[str] = []  # its value
    for argument in takewhile(lambda each: each != "--", arguments):
        if argument.startswith("--"):
            name, sign, value = argument.partition("=")
            words = [value] if sign else []
            values[name].append(words)
        elif name in lists or not words:  # any other word is a positional argument
            words.append(argument)
    for name, given in values.items():
        if name in flags and any(each != given[-1] for each in given):
            if (command, name) == ("eval", "--draft"):  # its results would pass for both drafts'
                raise InputError(
                    f"--draft is given {len(given)} times. Give one, or use `blockdraft compare`."
                )
            last = " ".join(given[-1])
            note(f"Warning: {name} is given {len(given)} times, so only {last:.200} counts.")


def parse(command: str, arguments: Sequence[str]) -> Options:
    parser = make_parser(command)
    values = parser.parse_args(arguments)
    check_repeats(command, arguments)
    from_file = []
    if values.config is not None:
        defaults = file_defaults(command, values, arguments)
        from_file = [name for name in defaults if values[name] is None]
        parser.set_defaults(defaults)
        values = parser.parse_args(arguments)
    groups = []
    for group in COMMANDS[command].groups:
        own = {item.name: values[item.name] for item in fields(group)}
        groups.append(group(**own))
    return Options(groups, from_file)


def version() -> str:
    try:
        return metadata.version("blockdraft")
    except metadata.PackageNotFoundError as error:
        raise InputError("This copy is not installed, so it has no version. Install it.") from error


def dispatch(arguments: Sequence[str], started: float) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(overview())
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
    if arguments is None:
        arguments = sys.argv[1:]
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return dispatch(list(arguments), time.monotonic())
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
