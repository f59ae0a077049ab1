"""The wording of requests about code: ours, and the user's own from a file."""

import random
from functools import cache
from pathlib import Path
from string import Formatter
from typing import NamedTuple

import yaml

from blockdraft.errors import InputError, first_line

FILE_PLACEHOLDERS = {"path", "language", "tag"}
FUNCTION_PLACEHOLDERS = {"name", "signature", "comment", "task", "code", "stub", "start"}
COMMIT_PLACEHOLDERS = {"message", "before", "diff"}
# Beside those of the file, a template takes its placeholders from one of these.
PIECE_PLACEHOLDERS = (FUNCTION_PLACEHOLDERS, COMMIT_PLACEHOLDERS, {"excerpt"})


class Kind(NamedTuple):
    """Templates that ask for the same sort of answer."""

    weight: float  # against the other kinds that a piece of code can fill
    templates: tuple[str, ...]


# Where clients put the code and the request. CODE and REQUEST are replaced before formatting.
LAYOUTS = (
    "REQUEST.\n\n{path}\n```{tag}\nCODE\n```",
    "REQUEST in `{path}`:\n```{tag}\nCODE\n```",
    "```{tag}\nCODE\n```\nREQUEST.",
    "Here is some code from {path}:\n\n```{tag}\nCODE\n```\n\nREQUEST. Show the updated code.",
    "File: {path}\n```{tag}\nCODE\n```\nChange this {language} code as follows: REQUEST",
    '<file path="{path}">\nCODE\n</file>\n\nREQUEST. Reply with the new code only.',
    "I have this {language} code:\n\nCODE\n\nREQUEST.",
)
EDITS = (
    "Add error handling",
    "Add comments",
    "Add a documentation comment to `{name}`",
    "Add logging to `{name}`",
    "Check the arguments before they are used",
    "Fix the bug in `{name}`",
    "Give the variables clearer names",
    "Make `{name}` faster",
    "Refactor this so that it is easier to read",
    "Simplify `{name}`",
)


def edit_templates(code: str, requests: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        layout.replace("CODE", code).replace("REQUEST", request)
        for layout in LAYOUTS
        for request in requests
    )


INSTRUCTIONS = (
    "Write a {language} function to {task}.",
    "How do I {task} in {language}?",
    "I need {language} code to {task}. Include a short example.",
    "In {path}, add a function called `{name}` to {task}.",
    "Write `{signature}` in {language}. It should {task}.",
    "Implement `{name}` in {language}: {comment}.",
)
SIGNATURES = (
    "Implement `{signature}` for {path}.",
    "Write the {language} function `{signature}`.",
)
COMPLETIONS = (
    "Complete this function from {path}:\n```{tag}\n{stub}\n```",
    "```{tag}\n{stub}\n```\nFill in the body.",
    "Finish this {language} code:\n```{tag}\n{start}\n```",
)
QUESTIONS = (
    "Write unit tests for `{name}` in {path}:\n```{tag}\n{code}\n```",
    "Explain what this {language} code does:\n```{tag}\n{code}\n```",
    "```{tag}\n{code}\n```\nReview this function. Is anything wrong with it?",
)
REVIEWS = (
    "Write a commit message for this change to {path}:\n```diff\n{diff}\n```",
    "Review this change to {path}:\n```diff\n{diff}\n```",
)
# Most requests are edits, whose answers copy the prompt. A draft is slow to learn that.
CHAT_KINDS = (
    Kind(6, INSTRUCTIONS),
    Kind(0.5, SIGNATURES),
    Kind(0.5, COMPLETIONS),
    Kind(6, edit_templates("{code}", EDITS)),
    Kind(0.5, QUESTIONS),
    Kind(24, edit_templates("{before}", ("{message}",))),
    Kind(1, REVIEWS),
    Kind(6, edit_templates("{excerpt}", tuple(each for each in EDITS if "{" not in each))),
    Kind(1, ("Continue {path}:\n```{tag}\n{excerpt}\n```",)),
    Kind(1, ("Explain this part of {path}:\n```{tag}\n{excerpt}\n```",)),
)
RAW_KINDS = (Kind(1, ("{stub}\n", "{start}\n", "{excerpt}\n")),)


@cache
def placeholders(template: str) -> frozenset[str]:
    return frozenset(name for _, name, _, _ in Formatter().parse(template) if name is not None)


def draw_request(
    kinds: tuple[Kind, ...], values: dict[str, str], lots: random.Random
) -> str | None:
    """From the templates whose placeholders all have values. None if there is no such one."""
    usable = []
    for weight, templates in kinds:
        if filled := tuple(each for each in templates if placeholders(each) <= values.keys()):
            usable.append(Kind(weight, filled))
    if not usable:
        return None
    (kind,) = lots.choices(usable, [each.weight for each in usable])
    return lots.choice(kind.templates).format_map(values)


def check_template(template: str, where: str) -> None:
    advice = "Write a literal brace twice: {{ or }}."
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise InputError(f"{where} has a stray brace. {advice}") from error
    known = FILE_PLACEHOLDERS.union(*PIECE_PLACEHOLDERS)
    for _, name, form, conversion in parts:
        if name is not None and (name not in known or form or conversion):
            raise InputError(
                f"{where} has the unknown placeholder {name!r:.40}. "
                f"Use {', '.join(sorted(known))}, each alone in its braces. {advice}"
            )
    own = placeholders(template) - FILE_PLACEHOLDERS
    if not own or not any(own <= each for each in PIECE_PLACEHOLDERS):
        groups = "; or ".join(", ".join(sorted(each)) for each in PIECE_PLACEHOLDERS)
        raise InputError(f"{where} needs placeholders from one of these groups: {groups}.")


def parse_templates(path: Path, text: str) -> tuple[str, ...]:
    """The list of strings in the YAML `text`, which was read from `path`."""
    advice = "Write a YAML list of strings, and quote those that start with { or hold ': '."
    try:
        templates = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path} line {mark.line + 1}" if mark else path
        raise InputError(f"{place} is not valid YAML ({first_line(error)}). {advice}") from error
    if not isinstance(templates, list) or not templates:
        raise InputError(f"{path} holds no list of templates. {advice}")
    for number, template in enumerate(templates, 1):
        where = f"Template {number} of {path}"
        if not isinstance(template, str):
            raise InputError(f"{where} is not a string. {advice}")
        check_template(template, where)
    return tuple(templates)
