"""What counts as source code, and which source files must not train."""

import os
import re
import tokenize
import zlib
from pathlib import Path

from blockdraft.sources.files.text_files import open_text
from blockdraft.target.chat import Refused

UNKNOWN_LANGUAGE = "source"
# This table decides which files give prompts, and its names stand in them. A run folder takes a
# prompt that has changed for a new one, and answers it again.
# That rules out a library's table, which changes with the installed version.
SUFFIXES = {
    "Ada": ".adb .ads",
    "Assembly": ".asm .s",
    "Bash": ".sh .bash .zsh",
    "C": ".c .h",
    "C#": ".cs",
    "C++": ".cc .cpp .cxx .hh .hpp .hxx",
    "Clojure": ".clj .cljs",
    "COBOL": ".cob .cbl",
    "CUDA": ".cu .cuh",
    "Cython": ".pyx",
    "Dart": ".dart",
    "Elixir": ".ex .exs",
    "Elm": ".elm",
    "Erlang": ".erl",
    "F#": ".fs",
    "Fortran": ".f .f90 .f95",
    "Go": ".go",
    "Groovy": ".groovy",
    "Haskell": ".hs",
    "Java": ".java",
    "JavaScript": ".js .jsx .mjs .cjs",
    "Julia": ".jl",
    "Kotlin": ".kt .kts",
    "Lean": ".lean",
    "Lisp": ".lisp .el",
    "Lua": ".lua",
    "Nim": ".nim",
    "Nix": ".nix",
    "OCaml": ".ml .mli",
    "Pascal": ".pas",
    "Perl": ".pl .pm",
    "PHP": ".php",
    "PowerShell": ".ps1",
    "Python": ".py",
    "R": ".r",
    "Ruby": ".rb",
    "Rust": ".rs",
    "Scala": ".scala",
    "Scheme": ".scm .rkt",
    "Solidity": ".sol",
    "SQL": ".sql",
    "Svelte": ".svelte",
    "Swift": ".swift",
    "Terraform": ".tf",
    "TypeScript": ".ts .tsx .mts",
    "Verilog": ".sv .svh",
    "VHDL": ".vhd .vhdl",
    "Visual Basic": ".vb",
    "Vue": ".vue",
    "Zig": ".zig",
    UNKNOWN_LANGUAGE: ".m .mm .v",  # several languages share these
}
LANGUAGES = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes.split()}
# Prose, settings, data, keys and files with no suffix are never taken for an unlisted language.
NOT_CODE = re.compile(
    r"|\.(md|rst|txt|log|lock|json|jsonl|ndjson|csv|tsv|gz|parquet|arrow|ya?ml|toml|ini|cfg|conf"
    r"|properties|xml|svg|map|bak|orig|out|env|pem|key|crt|pub|tfvars|tfstate|mod|sum|html|css"
    r"|pdf|ipynb|ppk|asc|ovpn|[^a-z].*)"
)
MAX_FILE_BYTES = 2**20
BINARY_PROBE_BYTES = 512
HEADER_CHARACTERS = 500  # a generator leaves its mark at the top of the file
GENERATED_NAME = re.compile(r"\.min\.|\.bundle\.|_pb2|\.pb\.")
GENERATED_MARK = re.compile(r"@generated|generated.{0,80}do not edit", re.IGNORECASE)
SECRET_NAME = re.compile(r"(secrets?|credentials?|passwords|api_?keys|local_settings|wp-config)\.")
PRIVATE_KEY = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY|PuTTY-User-Key-File"
ACCESS_TOKEN = (
    r"\b(AKIA[0-9A-Z]{16}|AIza[\w-]{35}|(gh[pousr]|hf)_[A-Za-z0-9]{30}|github_pat_\w{30}"
    r"|glpat-[\w-]{20}|xox[abprs]-[\w-]{10}|sk(-|_live_)(?=[\w-]{0,40}\d)[\w-]{24})"
)
PASSWORD_IN_URL = r"://[^\s/:@]{1,64}:(?!(?i:pass|secret))[^\s/@${}<>%*]{8,64}@"
ASSIGNED_SECRET = (
    # A name such as `api_key`,
    r"(?i:(secret|passw(or)?d|api_?key|token)(_?key)?)"
    # assigned in code, perhaps with a type, or as a shell variable,
    r"""(["']?(:\s?\w{1,10})?\s{0,4}(:|:?=>?)\s{0,4}["']|(?<=[A-Z])=)"""
    # to a literal with digits and small letters. Placeholders seldom have both.
    r"""(?=[^"'\s]{0,128}\d)(?=[^"'\s]{0,128}[a-z])[^"'\s{}<>()\[$]{10,256}(["'\s]|$)"""
)
SECRET = re.compile("|".join([PRIVATE_KEY, ACCESS_TOKEN, PASSWORD_IN_URL, ASSIGNED_SECRET]))
HOLDS_SECRET = "it seems to hold a secret"
NOT_TEXT = "it is not readable text"


def is_code(path: Path) -> bool:
    return path.suffix.lower() in LANGUAGES


def language_of(path: Path) -> str:
    return LANGUAGES.get(path.suffix.lower(), UNKNOWN_LANGUAGE)


def fence_tag(language: str) -> str:
    """What follows the backticks that open a Markdown code block."""
    return "" if language == UNKNOWN_LANGUAGE else language.lower()


def may_be_code(path: Path) -> bool:
    """Whether this is a text file that could be in an unlisted language."""
    if NOT_CODE.fullmatch(path.suffix.lower()) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return b"\0" not in file.read(BINARY_PROBE_BYTES)


def read_text(path: Path) -> str:
    try:
        with open_text(path) as file:
            return file.read(MAX_FILE_BYTES)
    except UnicodeError:
        with tokenize.open(path) as file:  # Python files may declare their own encoding
            return file.read()


def read_code(path: Path) -> str:
    """The text of a source file. Raises `Refused` with the reason if it must not train."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Refused(f"it is over {MAX_FILE_BYTES:,} bytes")
    try:
        code = read_text(path)
    except (OSError, EOFError, zlib.error, UnicodeError, SyntaxError, LookupError) as error:
        raise Refused(NOT_TEXT) from error
    if "\0" in code:
        raise Refused(NOT_TEXT)
    name = path.name.lower()
    if SECRET_NAME.match(name) or SECRET.search(code):
        raise Refused(HOLDS_SECRET)
    if GENERATED_NAME.search(name) or GENERATED_MARK.search(code[:HEADER_CHARACTERS]):
        raise Refused("it is generated code")
    return code
