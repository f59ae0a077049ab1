"""Short requests: Python's functions as tasks, and a few excerpts of any other file.

The default run uses them. Run folders that were prepared with them continue only while the same
code gives the same prompts, so their wording and their order are fixed.
"""

import ast
import random
import re
import textwrap
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from blockdraft.files import digest
from blockdraft.sources.code.code_files import fence_tag
from blockdraft.sources.code.tasks import task_of

# In characters. A long prompt costs as much compute as an answer, and only answers train.
MAX_EXCERPT_LENGTH = 400
MAX_EXCERPTS = 8

INSTRUCTIONS = (
    "Write a Python function to {task}.",
    "Write a function that will {task}.",
    "How do I {task} in Python?",
    "I need Python code to {task}. Include a short example.",
    "Implement a function called `{name}` to {task}.",
    "Write `{signature}` in Python. It should {task}.",
)
CODE_REQUESTS = (
    "Complete this function:\n```python\n{stub}\n```",
    "Implement the following so that it does what its docstring says.\n\n```python\n{stub}\n```",
    "{stub}\n\nFill in the body.",
    "Finish the code:\n```python\n{start}\n```",
    "Write unit tests for this function:\n```python\n{code}\n```",
    "Add type hints and comments:\n```python\n{code}\n```",
    "Explain what this code does:\n```python\n{code}\n```",
)
# A function gives one request, drawn from those whose fields it can fill. Instructions are drawn
# most often: with short prompts and long answers, they yield 1.5 times the tokens for the compute.
REQUESTS = 4 * INSTRUCTIONS + CODE_REQUESTS
RAW_REQUESTS = ("{stub}\n", "{start}\n")

# The group holds the blank lines before an unindented one. Any other run of white space is passed
# over whole, or each of its line ends would start a search to its end.
TOP_LEVEL_BREAK = re.compile(r"(\n\s*\n(?=\S))|\n\s*")
PLACEHOLDER = re.compile(r"{(\w+)}")

Function = ast.FunctionDef | ast.AsyncFunctionDef


class CodeRequest(NamedTuple):
    line: int
    prompt: str


def functions(node: ast.Module | ast.ClassDef) -> Iterator[Function]:
    for child in node.body:
        if isinstance(child, Function):
            yield child
        elif isinstance(child, ast.ClassDef):
            yield from functions(child)


def template_fields(node: Function, lines: list[str]) -> dict[str, str]:
    """The placeholders of the request templates that this function can fill."""

    def source_up_to(last_line: int | None) -> str:
        return textwrap.dedent("\n".join(lines[node.lineno - 1 : last_line]))

    docstring = ast.get_docstring(node)
    name_as_words = node.name.strip("_").replace("_", " ")
    fields = {
        "name": node.name,
        "signature": f"{node.name}({ast.unparse(node.args)})",
        "task": task_of(docstring or "") or task_of(name_as_words) or "",
    }
    if docstring:
        fields["stub"] = source_up_to(node.body[0].end_lineno)
    is_public = not node.name.startswith("_")
    if len(node.body) > 2 and (docstring or is_public):
        fields["code"] = source_up_to(node.end_lineno)
        fields["start"] = source_up_to(node.body[1].end_lineno)
    return {key: text for key, text in fields.items() if 0 < len(text) <= MAX_EXCERPT_LENGTH}


def function_requests(code: str, raw: bool) -> Iterator[CodeRequest]:
    with warnings.catch_warnings(action="ignore"):
        try:
            tree = ast.parse(code)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return  # written for another version of Python; the file still gives excerpts
    lines = code.split("\n")
    templates = RAW_REQUESTS if raw else REQUESTS
    for node in functions(tree):
        try:
            fields = template_fields(node, lines)
        except (RecursionError, ValueError):  # a default value that cannot be written out again
            continue
        usable = [each for each in templates if set(PLACEHOLDER.findall(each)) <= set(fields)]
        if usable:
            # Seeded by content, so that copies of a function give duplicates, which are removed.
            template = random.Random(digest(fields)).choice(usable)
            yield CodeRequest(node.lineno, template.format(**fields))


def excerpt_requests(code: str, language: str, raw: bool, count: int) -> Iterator[CodeRequest]:
    """Ask to continue the file's prefix, and pieces further on that start after a blank line."""
    starts = [0, *(match.end() for match in TOP_LEVEL_BREAK.finditer(code) if match[1])]
    stride = max(1, len(starts) // count)
    for start in starts[::stride][:count]:
        window = code[start : start + MAX_EXCERPT_LENGTH]
        whole_lines, _, _ = window.rpartition("\n")
        excerpt = whole_lines or window
        if not excerpt.strip():
            continue
        if raw:
            prompt = f"{excerpt}\n"
        else:
            prompt = f"Continue this {language} file:\n```{fence_tag(language)}\n{excerpt}\n```"
        yield CodeRequest(code.count("\n", 0, start) + 1, prompt)


def short_requests(code: str, language: str, raw: bool) -> list[CodeRequest]:
    """With `raw`, for a target without a chat template, every request is code to continue."""
    requests = list(function_requests(code, raw)) if language == "Python" else []
    excerpt_count = 1 if requests else MAX_EXCERPTS
    return requests + list(excerpt_requests(code, language, raw, excerpt_count))
