"""Turn source files into the coding requests that their owners would make."""

import ast
import random
import re
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path

from blockdraft.files import digest
from blockdraft.sources.code_files import LANGUAGES, read_code
from blockdraft.sources.example import Conversation, Skips
from blockdraft.target.chat import Refused

EXCERPT = 400  # characters; a long prompt costs as much as an answer, and teaches nothing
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
# A function gives one request, drawn from those whose fields it can fill. Instructions count most:
# with short prompts and long answers, they yield half as many tokens again for the same compute.
REQUESTS = 4 * INSTRUCTIONS + CODE_REQUESTS
RAW_REQUESTS = ("{stub}\n", "{start}\n")


def functions(node: ast.Module | ast.ClassDef) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef]:
    for child in node.body:
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield child
        elif isinstance(child, ast.ClassDef):
            yield from functions(child)


def task_of(docstring: str) -> str | None:
    """A docstring's first sentence, as what follows "to": "Returns x." gives "return x"."""
    sentence = re.split(r"\.\s|\.$", " ".join(docstring.split("\n\n")[0].split()))[0]
    verb, _, rest = sentence.partition(" ")
    is_verb = verb.isalpha() and verb.lower() not in ("a", "an", "the", "this", "if", "same", "see")
    if not is_verb or rest.count(" ") < 2 or len(sentence) > EXCERPT // 2:
        return None
    verb = re.sub(r"(?<=ch|sh|ss)es$|(?<![isu])s$", "", re.sub("ies$", "y", verb.lower()))
    return f"{verb} {rest}"


def fields_of(node: ast.FunctionDef | ast.AsyncFunctionDef, lines: list[str]) -> dict[str, str]:
    def through(line: int | None) -> str:
        return textwrap.dedent("\n".join(lines[node.lineno - 1 : line]))

    docstring, code = ast.get_docstring(node), through(node.end_lineno)
    fields = {"name": node.name, "signature": f"{node.name}({ast.unparse(node.args)})"}
    words = node.name.strip("_").replace("_", " ")
    fields["task"] = task_of(docstring or "") or task_of(words) or ""
    if docstring:
        fields["stub"] = through(node.body[0].end_lineno)
    if len(node.body) > 2 and (docstring or not node.name.startswith("_")):
        fields["code"] = code
        fields["start"] = through(node.body[1].end_lineno)
    return {key: text for key, text in fields.items() if 0 < len(text) <= EXCERPT}


def function_requests(code: str, raw: bool) -> Iterator[tuple[int, str]]:
    with warnings.catch_warnings(action="ignore"):
        try:
            tree = ast.parse(code)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return  # written for another Python; its excerpts still serve
    lines = code.split("\n")
    for node in functions(tree):
        try:
            fields = fields_of(node, lines)
        except (RecursionError, ValueError):  # a default value that cannot be written out again
            continue
        usable = [
            request
            for request in (RAW_REQUESTS if raw else REQUESTS)
            if set(re.findall(r"{(\w+)}", request)) <= set(fields)
        ]
        if usable:
            # Seeded by content, so that copies of a function give duplicates, which are removed.
            yield node.lineno, random.Random(digest(fields)).choice(usable).format(**fields)


def excerpt_requests(code: str, language: str, raw: bool, count: int) -> Iterator[tuple[int, str]]:
    """Ask to continue the file's prefix, and pieces further on that start after a blank line."""
    starts = [0, *(match.end() for match in re.finditer(r"\n\s*\n(?=\S)", code))]
    for start in starts[:: max(1, len(starts) // count)][:count]:
        excerpt = code[start : start + EXCERPT].rpartition("\n")[0] or code[start:][:EXCERPT]
        if excerpt.strip():
            tag = "" if language == "source" else language.lower()
            request = f"Continue this {language} file:\n```{tag}\n{excerpt}\n```"
            yield code.count("\n", 0, start) + 1, f"{excerpt}\n" if raw else request


def code_conversations(path: Path, raw: bool, skips: Skips) -> Iterator[Conversation]:
    """With `raw`, for a target without a chat template, every request is code to continue."""
    try:
        code = read_code(path)
    except Refused as error:
        skips.add(str(path), str(error))
        return
    skips.records += 1
    language = LANGUAGES.get(path.suffix.lower(), "source")
    requests = list(function_requests(code, raw)) if language == "Python" else []
    requests += excerpt_requests(code, language, raw, 1 if requests else MAX_EXCERPTS)
    group = digest(code)
    for line, request in requests:
        yield Conversation([{"role": "user", "content": request}], f"{path} line {line}", group)
