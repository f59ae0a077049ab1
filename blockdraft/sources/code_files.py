"""What counts as source code, and which source files must not train."""

import os
import re
import tokenize
import zlib
from pathlib import Path

from blockdraft.sources.text_files import open_text
from blockdraft.target.chat import Refused

SUFFIXES = {
    **{"Python": "py", "JavaScript": "js jsx mjs cjs", "TypeScript": "ts tsx mts", "C": "c h"},
    **{"C++": "cc cpp cxx hh hpp hxx", "CUDA": "cu cuh", "C#": "cs", "Go": "go", "Java": "java"},
    **{"Kotlin": "kt kts", "Rust": "rs", "Ruby": "rb", "PHP": "php", "Swift": "swift"},
    **{"Scala": "scala", "Lua": "lua", "Bash": "sh bash zsh", "SQL": "sql", "R": "r"},
    **{"Julia": "jl", "Haskell": "hs", "OCaml": "ml mli", "F#": "fs", "Elixir": "ex exs"},
    **{"Erlang": "erl", "Clojure": "clj cljs", "Lisp": "lisp el", "Scheme": "scm rkt"},
    **{"Dart": "dart", "Zig": "zig", "Nim": "nim", "Perl": "pl pm", "Groovy": "groovy"},
    **{"Fortran": "f f90 f95", "COBOL": "cob cbl", "Ada": "adb ads", "Pascal": "pas"},
    **{"Solidity": "sol", "Verilog": "sv svh", "VHDL": "vhd vhdl", "Assembly": "asm s"},
    **{"Vue": "vue", "Svelte": "svelte", "Elm": "elm", "Terraform": "tf", "Nix": "nix"},
    **{"PowerShell": "ps1", "Cython": "pyx", "Lean": "lean", "Visual Basic": "vb"},
    "source": "m mm v",  # each of these is shared by languages
}
LANGUAGES = {f".{each}": name for name, suffixes in SUFFIXES.items() for each in suffixes.split()}
# Prose, settings, data and keys, which are no code in an unlisted language either.
NOT_CODE = re.compile(
    r"|\.(md|rst|txt|log|lock|json|jsonl|ndjson|csv|tsv|gz|parquet|arrow|ya?ml|toml|ini|cfg|conf"
    r"|properties|xml|svg|map|bak|orig|out|env|pem|key|crt|pub|tfvars|tfstate|mod|sum|html|css"
    r"|pdf|ipynb|ppk|asc|ovpn|[^a-z].*)"
)
MAX_FILE_BYTES = 2**20
GENERATED_NAME = re.compile(r"\.min\.|\.bundle\.|_pb2|\.pb\.")
GENERATED_MARK = re.compile(r"@generated|generated.{0,80}do not edit", re.IGNORECASE)
SECRET_NAME = re.compile(r"(secrets?|credentials?|passwords|api_?keys|local_settings|wp-config)\.")
SECRET = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY|PuTTY-User-Key-File"
    r"|\b(AKIA[0-9A-Z]{16}|AIza[\w-]{35}|(gh[pousr]|hf)_[A-Za-z0-9]{30}|github_pat_\w{30}"
    r"|glpat-[\w-]{20}|xox[abprs]-[\w-]{10}|sk(-|_live_)(?=[\w-]{0,40}\d)[\w-]{24})"
    r"|://[^\s/:@]{1,64}:(?!(?i:pass|secret))[^\s/@${}<>%*]{8,64}@"
    # A name for a secret, set to a literal with digits and small letters.
    r"|(?i:(secret|passw(or)?d|api_?key|token)(_?key)?)"
    r"""(["']?(:\s?\w{1,10})?\s{0,4}(:|:?=>?)\s{0,4}["']|(?<=[A-Z])=)"""
    r"""(?=[^"'\s]{0,128}\d)(?=[^"'\s]{0,128}[a-z])[^"'\s{}<>()\[$]{10,256}(["'\s]|$)"""
)


def is_code(path: Path) -> bool:
    return path.suffix.lower() in LANGUAGES


def may_be_code(path: Path) -> bool:
    if NOT_CODE.fullmatch(path.suffix.lower()) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return b"\0" not in file.read(512)


def read_text(path: Path) -> str:
    try:
        with open_text(path) as file:
            return file.read(MAX_FILE_BYTES)
    except UnicodeError:
        with tokenize.open(path) as file:  # Python files may declare their own encoding
            return file.read()


def read_code(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Refused(f"it is over {MAX_FILE_BYTES:,} bytes")
    try:
        code = read_text(path)
    except (OSError, EOFError, zlib.error, UnicodeError, SyntaxError, LookupError):
        code = "\0"
    if "\0" in code:
        raise Refused("it is not readable text")
    if SECRET_NAME.match(path.name.lower()) or SECRET.search(code):
        raise Refused("it seems to hold a secret")
    if GENERATED_NAME.search(path.name.lower()) or GENERATED_MARK.search(code[:500]):
        raise Refused("it is generated code")
    return code
