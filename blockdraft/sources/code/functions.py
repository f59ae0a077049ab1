"""The named functions of a source file with their comments, in any language that has a grammar."""

import inspect
import re
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

from tree_sitter import Node, Parser
from tree_sitter_language_pack import get_parser

from blockdraft.console import note
from blockdraft.sources.code.code_files import language_of

GRAMMARS = {
    "Ada": "ada",
    "Bash": "bash",
    "C": "c",
    "C#": "csharp",
    "C++": "cpp",
    "CUDA": "cuda",
    "Erlang": "erlang",
    "Fortran": "fortran",
    "Go": "go",
    "Haskell": "haskell",
    "Java": "java",
    "JavaScript": "javascript",
    "Julia": "julia",
    "Kotlin": "kotlin",
    "Lua": "lua",
    "Nim": "nim",
    "Pascal": "pascal",
    "Perl": "perl",
    "PHP": "php",
    "PowerShell": "powershell",
    "Python": "python",
    "R": "r",
    "Ruby": "ruby",
    "Rust": "rust",
    "Scala": "scala",
    "Solidity": "solidity",
    "Swift": "swift",
    "TypeScript": "typescript",
}
GRAMMAR_BY_SUFFIX = {".tsx": "tsx", ".h": "cpp"}  # a header may be C or C++
LONGEST_PARSE = 5  # seconds; on text that is not in its language, a parser takes quadratic time

# The grammars' names for their nodes.
FUNCTIONS = frozenset(
    {
        "arrow_function",
        "constructor_declaration",
        "defProc",
        "fun_decl",
        "func_declaration",
        "function",
        "function_declaration",
        "function_definition",
        "function_expression",
        "function_item",
        "function_statement",
        "generator_function_declaration",
        "method",
        "method_declaration",
        "method_definition",
        "proc_declaration",
        "singleton_method",
        "subprogram_body",
        "subroutine",
        "subroutine_declaration_statement",
    }
)
# These give a function without a name the one on their left.
ASSIGNMENTS = frozenset(
    {
        "assignment_expression",
        "binary_operator",
        "field_definition",
        "pair",
        "public_field_definition",
        "variable_declarator",
    }
)
WRAPPERS = frozenset({"decorated_definition", "template_declaration"})
ANNOTATIONS = frozenset({"attribute_item", "decorator"})  # may stand between comment and function
NAME_BEFORE_BRACKET = re.compile(r"(\w[\w-]{0,80}) ?\(")
COMMENT_MARKS = re.compile(r"^[\s/*#'!%;(|{-]+|\*[/)]$|-}$|</?summary>")
QUOTES = "\"'"


class Function(NamedTuple):
    """Its lines count from 0, and each end is the first line after."""

    name: str
    signature: str
    description: str  # the text of its comment or docstring, if it has one
    start: int  # of its comment
    body_start: int  # after any docstring
    end: int


@cache
def parser_for(grammar: str) -> Parser:
    parser = get_parser(cast(Any, grammar))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        parser.timeout_micros = LONGEST_PARSE * 10**6  # type: ignore[misc]
    return parser


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def rows_of(node: Node) -> range:
    """A node that takes its line end with it does not reach into the next line."""
    first, _ = node.start_point
    last, column = node.end_point
    return range(first, last + 1 if column else last)


def name_of(node: Node, parent: Node, signature: str) -> str | None:
    name = node.child_by_field_name("name")
    if name and name.is_named:  # R's is the keyword
        return text_of(name)
    if parent.type in ASSIGNMENTS:
        return text_of(parent.named_children[0]).rpartition(".")[2]
    if node.type in ("arrow_function", "function_expression"):
        return None  # a callback
    before_bracket = NAME_BEFORE_BRACKET.search(signature)
    if before_bracket:
        return None if before_bracket[1] == "function" else before_bracket[1]
    in_header = node.named_children[0].child_by_field_name("name") if node.named_children else None
    return text_of(in_header) if in_header else None


def body_of(node: Node) -> Node | None:
    unnamed = (child for child in node.named_children if child.type == "function_body")
    return node.child_by_field_name("body") or next(unnamed, None)


def docstring_of(body: Node) -> Node | None:
    """Python's. Only its grammar has both of these node types."""
    statements = (child for child in body.named_children if "comment" not in child.type)
    first = next(statements, None)
    return first if first and (body.type, first.type) == ("block", "string") else None


def function_at(node: Node, parent: Node, notes: dict[int, Node]) -> Function | None:
    """`notes` has the comments and annotations above it, by their last lines."""
    is_wrapped = parent.type in WRAPPERS or parent.type in ASSIGNMENTS
    head = parent if parent.type in ASSIGNMENTS else node
    rows = rows_of(parent if is_wrapped else node)
    if len(rows) < 2 or node.has_error:
        return None

    body = body_of(node)
    if body is None:
        header = text_of(head).partition("\n")[0]
        last_header_row = rows.start
    else:
        before_body = [each for each in node.children if each.end_byte <= body.start_byte]
        ends = [each.end_byte for each in before_body if "comment" not in each.type]
        header = (head.text or b"")[: max(ends, default=body.start_byte) - head.start_byte].decode()
        opens_with_brace = (body.text or b"").startswith(b"{")
        last_header_row = rows_of(head).start + header.rstrip().count("\n")
        if opens_with_brace:
            last_header_row = rows_of(body).start
    signature = " ".join(header.split()).removesuffix("=>").rstrip(" {:=")
    name = name_of(node, parent, signature)
    if name is None:
        return None

    start = rows.start
    comment: list[str] = []
    while above := notes.get(start - 1):
        start = rows_of(above).start
        if above.type not in ANNOTATIONS:
            comment += reversed(text_of(above).splitlines())
    description = "\n".join(COMMENT_MARKS.sub("", line.strip()) for line in reversed(comment))
    body_start = last_header_row + 1
    if body and (docstring := docstring_of(body)):
        description = inspect.cleandoc(text_of(docstring).lstrip("rRuU").strip(QUOTES))
        body_start = rows_of(docstring).stop
    return Function(name, signature, description.strip(), start, body_start, rows.stop)


def functions_in(code: str, path: Path) -> Iterator[Function]:
    """In their order, without those within another, or on one line."""
    grammar = GRAMMAR_BY_SUFFIX.get(path.suffix.lower()) or GRAMMARS.get(language_of(path))
    if grammar is None:
        return
    source = code.encode()
    parser = parser_for(grammar)
    try:
        root = parser.parse(source).root_node
    except ValueError:  # its time is up
        parser.reset()
        note(f"Warning: {path} does not parse in {LONGEST_PARSE} seconds, so it gives excerpts.")
        return
    notes: dict[int, Node] = {}
    pending = [(root, root)]  # a stack of nodes with their parents, as code can nest very deep
    while pending:
        node, parent = pending.pop()
        if "comment" in node.type or node.type in ANNOTATIONS or node.type == "haddock":
            _, column = node.start_point
            if not source[node.start_byte - column : node.start_byte].strip():
                notes[rows_of(node).stop - 1] = node
        elif node.type in FUNCTIONS and (function := function_at(node, parent, notes)):
            yield function
        elif len(rows_of(node)) > 1:
            pending += ((child, node) for child in reversed(node.named_children))
