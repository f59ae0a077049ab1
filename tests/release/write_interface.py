"""Write interface.json. It was run once, on commit 8866076, and later code must not replace it.

With this folder copied into a checkout of that commit:

    python -m tests.release.write_interface
"""

import inspect
import json
import re
from dataclasses import fields
from pathlib import Path
from typing import get_args, get_origin

from blockdraft import Speculator
from blockdraft.cli import parse
from tests.release import stored

POSITIONALS = {
    "inspect": {"source": "a.jsonl"},
    "generate": {"prompt": "Hello"},
    "report": {"results": ["a.json", "b=b.json"]},
}
EXAMPLES = {str: "some/text", int: 3, float: 0.25, bool: True, dict: {"enable_thinking": False}}
# Words that docs/interface.md sets as code, and that are no keys.
NOT_KEYS = {"coupled"}
# Keys that stand only in an answer that differs from plain decoding, which no command brings about.
OUT_OF_REACH = {"position", "logit_gap", "near_tie"}


def without_none(kind):
    return get_args(kind)[0] if type(None) in get_args(kind) else kind


def values_to_try(kind, column):
    """Every choice, or else an example and the bounds, from the column "Values"."""
    if get_origin(kind) is list:
        return [values_to_try(get_args(kind)[0], column)]
    if choices := re.findall(r"`(.+?)`", column):
        return choices
    bounds = re.findall(r"at (?:least|most) ([\d,.]*\d)", column)
    example = EXAMPLES[get_origin(kind) or kind]
    return [example, *(kind(bound.replace(",", "")) for bound in bounds)]


def documented_flags():
    """Each command's flags, with their column "Values"."""
    found = {}
    for section in Path("docs/settings.md").read_text().split("\n## ")[1:]:
        rows = re.findall(r"^\| `--(.+?)` \|.*?\|(.*?)\|", section, re.MULTILINE)
        for command in section.splitlines()[0].split(", "):
            found.setdefault(command, {}).update(rows)
    return found


def describe_command(command, columns):
    positionals = POSITIONALS.get(command, {})
    options = parse(command, ["x"] if positionals else [])
    settings = {item.name: item for group in options.groups.values() for item in fields(group)}
    flags = {}
    for flag, column in columns.items():
        item = settings[flag.replace("-", "_")]
        values = values_to_try(without_none(item.type), column)
        flags[item.name] = {"default": item.default, "values": values}
    assert set(settings) == {*flags, *positionals}
    return {"positionals": positionals, "flags": flags}


def describe_method(method):
    found = []
    for parameter in inspect.signature(method).parameters.values():
        if parameter.name == "self" or parameter.kind == parameter.VAR_KEYWORD:
            continue
        entry = {"name": parameter.name, "positional": parameter.kind != parameter.KEYWORD_ONLY}
        if parameter.default is not parameter.empty:
            entry["default"] = parameter.default
        found.append(entry)
    return found


def result_keys():
    section = Path("docs/interface.md").read_text().partition("## Eval results")[2]
    return sorted(set(re.findall(r"`([a-z_]+)`", section)) - NOT_KEYS - OUT_OF_REACH)


def one_entry_a_line(value):
    text = json.dumps(value, indent=1)
    entry = r'\{\s+"(?:default|name)":.*?\n {3,4}\}'
    return re.sub(entry, lambda match: json.dumps(json.loads(match[0])), text, flags=re.DOTALL)


if __name__ == "__main__":
    flags = documented_flags()
    methods = ("from_pretrained", "generate", "stream")
    interface = {
        "commands": {name: describe_command(name, flags[name]) for name in flags},
        "methods": {name: describe_method(getattr(Speculator, name)) for name in methods},
        "result_keys": result_keys(),
    }
    (stored.HERE / "interface.json").write_text(one_entry_a_line(interface) + "\n")
