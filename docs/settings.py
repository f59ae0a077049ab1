"""Print docs/settings.md from the settings in the code."""

from dataclasses import Field
from typing import Any, Literal, get_args, get_origin

from blockdraft.cli import COMMANDS, POSITIONAL, fields_of
from blockdraft.config import flag

OPENING = """# Settings

`python docs/settings.py > docs/settings.md` writes this page from the code. Each flag is also
a key for `--config`. A default that is not shown follows from the hardware, draft or run."""
BOUNDS = {"least": "at least", "above": "above", "most": "at most"}


def choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return [f"`{each}`" for each in get_args(kind)]
    return [choice for part in get_args(kind) for choice in choices(part)]


def row(item: Field[Any]) -> str:
    name = item.name.upper() if item.name in POSITIONAL else flag(item.name)
    bounds = [
        f"{text} {item.metadata[key]:,}" for key, text in BOUNDS.items() if key in item.metadata
    ]
    has_default = item.default not in (None, "") and item.type is not bool
    default, values = f"`{item.default}`" * has_default, ", ".join(choices(item.type) + bounds)
    return f"| `{name}` | {default} | {values} | {item.metadata['help']} |"


def main() -> None:
    takers: dict[str, list[str]] = {}
    for command in COMMANDS:
        for item in fields_of(command).values():
            takers.setdefault(row(item), []).append(command)
    print(OPENING)
    for commands in dict.fromkeys(map(tuple, takers.values())):
        print(f"\n## {', '.join(commands)}\n")
        print("| Setting | Default | Values | Meaning |\n|---|---|---|---|")
        print("\n".join(text for text, own in takers.items() if tuple(own) == commands))


if __name__ == "__main__":
    main()
