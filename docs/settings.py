"""Print docs/settings.md from the settings in the code."""

from dataclasses import Field, fields
from typing import Any

from blockdraft.config import Settings
from blockdraft.usage import COMMANDS, TITLES, Entry, describe, introduction, sections

OPENING = """# Settings

Find your command below. Its table has the settings that are its own, or that differ for it. The
rest are in the [shared settings](#shared-settings) that it links to. `blockdraft COMMAND --help`
prints them all in one list.

The target is the model to speed up, and the draft is the small model that proposes its next tokens.
Each flag is also a key for `--config FILE.yaml`, such as `block_size: 8`. Flags override the file.

`python docs/settings.py > docs/settings.md` writes this page from the code."""
HEADER = "| Setting | Default | Values | Meaning |\n|---|---|---|---|"


def link(heading: str) -> str:
    anchor = heading.lower().replace(",", "").replace(" ", "-")
    return f"[{heading}](#{anchor})"


def commands_with(group: type[Settings]) -> list[str]:
    return [name for name, command in COMMANDS.items() if group in command.groups]


def is_shared(group: type[Settings]) -> bool:
    return len(commands_with(group)) > 1


def differs(item: Field[Any], command: str) -> bool:
    return describe(item, command) != describe(item)


def row(entry: Entry, remark: str = "") -> str:
    name = entry.name if entry.choices else f"{entry.name} {entry.value}".rstrip()
    values = [f"`{choice}`" for choice in entry.choices] + list(entry.bounds)
    if entry.choices and entry.value.endswith("..."):
        values.append("one or more")
    return f"| `{name}` | {entry.default} | {', '.join(values)} | {entry.text}{remark} |"


def command_section(command: str) -> str:
    rows = []
    links = []
    for group, items in sections(command).items():
        if is_shared(group):
            links.append(link(TITLES[group]))
        for item in items:
            if not is_shared(group) or differs(item, command):
                rows.append(row(describe(item, command)))
    parts = [f"## {command}", introduction(command), f"```sh\n{COMMANDS[command].example}\n```"]
    if rows:
        parts.append("\n".join([HEADER, *rows]))
    if links:
        parts.append(f"It also takes: {'; '.join(links)}.")
    return "\n\n".join(parts)


def shared_section(group: type[Settings]) -> str:
    commands = commands_with(group)
    rows = []
    for item in fields(group):
        exceptions = [link(command) for command in commands if differs(item, command)]
        remark = f". Differs for {', '.join(exceptions)}." if exceptions else ""
        rows.append(row(describe(item), remark))
    takers = f"For {', '.join(map(link, commands))}."
    return "\n\n".join([f"### {TITLES[group]}", takers, "\n".join([HEADER, *rows])])


def main() -> None:
    parts = [OPENING, f"Commands: {', '.join(map(link, COMMANDS))}."]
    parts.extend(command_section(command) for command in COMMANDS)
    parts.append("## Shared settings")
    parts.extend(shared_section(group) for group in TITLES if is_shared(group))
    print("\n\n".join(parts))


if __name__ == "__main__":
    main()
