"""Requests as an assistant gets them: from functions in any language, and from git history."""

import ast
import inspect
import json
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.commands.sources import as_json
from blockdraft.config import ColumnSettings
from blockdraft.sources.code.functions import functions_in
from blockdraft.sources.code.pieces import excerpt_pieces, task_in
from blockdraft.sources.code.request_style import STANDARD_LIBRARY, RequestStyle
from blockdraft.sources.example import Skips
from blockdraft.sources.reading import read_source

# By suffix: a documented function, and its signature where that is worth a check.
SAMPLES = {
    ".adb": ("-- DOC\nfunction add return Integer is\nbegin\n return 1;\nend;", None),
    ".c": ("/* DOC */\nstatic int *add(int a)\n{\n return a;\n}", "static int *add(int a)"),
    ".cpp": ("// DOC\ntemplate <class T>\nint& A::add(T a) {\n return a;\n}", "int& A::add(T a)"),
    ".cs": ("class A {\n/// <summary>DOC</summary>\nint add(int a) {\n return a;\n}}", None),
    ".cu": ("// DOC\n__global__ void add(int a) {\n a++;\n}", "__global__ void add(int a)"),
    ".erl": ("%% DOC\nadd(A) ->\n A.", None),
    ".f90": ("! DOC\nsubroutine add(a)\n a = 1\nend subroutine\n", "subroutine add(a)"),
    ".go": ("package a\n// DOC\nfunc (b *B) add(a int) {\n b.n++\n}", "func (b *B) add(a int)"),
    ".hs": ("-- | DOC\nadd a =\n  a", "add a"),
    ".java": ("class A {\n/**\n * DOC\n */\nint add(int a) {\n return a;\n}}", "int add(int a)"),
    ".jl": ("# DOC\nfunction add(a)\n a\nend", "function add(a)"),
    ".js": ("// DOC\nexports.add = function (a) {\n return a\n}", "exports.add = function (a)"),
    ".kt": ("/** DOC */\nfun add(a: Int): Int {\n return a\n}", "fun add(a: Int): Int"),
    ".lua": ("-- DOC\nlocal function add(a)\n return a\nend", "local function add(a)"),
    ".nim": ("# DOC\nproc add(a: int): int =\n  a", "proc add(a: int): int"),
    ".pas": ("// DOC\nfunction add(a: Integer): Integer;\nbegin\n add := a;\nend;", None),
    ".php": ("<?php\n/** DOC */\nfunction add($a) {\n return $a;\n}", "function add($a)"),
    ".pl": ("# DOC\nsub add {\n 1;\n}", "sub add"),
    ".ps1": ("# DOC\nfunction add($a) {\n $a\n}\n", "function add($a)"),
    ".py": ('@cache\ndef add(a):\n """DOC"""\n return a', "def add(a)"),
    ".r": ("#' DOC\nadd <- function(a) {\n a\n}", "add <- function(a)"),
    ".rb": ("class A\n# DOC\ndef add(a)\n a\nend\nend", "def add(a)"),
    ".rs": ("/// DOC\n#[inline]\npub fn add(a: u8) {\n a;\n}", "pub fn add(a: u8)"),
    ".scala": ("/** DOC */\ndef add(a: Int): Int = {\n a\n}", "def add(a: Int): Int"),
    ".sh": ("# DOC\nadd() {\n echo 1\n}", "add()"),
    ".sol": ("contract A {\n/// DOC\nfunction add(uint a) public {\n a;\n}}", None),
    ".swift": ("/// DOC\nfunc add(a: Int) -> Int {\n return a\n}", "func add(a: Int) -> Int"),
    ".ts": ("/** DOC */\nexport const add = (a: number) => {\n return a\n}", "add = (a: number)"),
    ".tsx": ("// DOC\nexport function add(a: P) {\n return <b>{a}</b>\n}", "function add(a: P)"),
}


def go_file(count=60, step="y++"):
    functions = (
        f"// Scale{n} returns x times {n}, café style.\nfunc Scale{n}(x int) int {{\n"
        f"\ty := x * {n}\n\t{step if n == 0 else 'y--'}\n\ty += {n}\n\treturn y\n}}\n"
        for n in range(count)
    )
    return "package scale\n\n" + "\n".join(functions)


def read(source, skips=None, **style):
    return list(read_source(str(source), ColumnSettings(), RequestStyle(**style), skips or Skips()))


def prompts(source, **style):
    return [each.messages[-1]["content"] for each in read(source, **style)]


def git(folder, *arguments):
    author = "-c", "user.name=A", "-c", "user.email=a@example.com"
    subprocess.run(["git", *author, *map(str, arguments)], cwd=folder, check=True)


def commit(folder, message, files):
    folder.mkdir(exist_ok=True)
    git(folder, "init", "-q")
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    git(folder, "add", "-f", ".")
    git(folder, "commit", "-qm", message)


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code/pkg").mkdir(parents=True)
    (tmp_path / "code/pkg/scale.go").write_text(go_file(), encoding="utf-8")
    return tmp_path / "code"


@pytest.mark.parametrize("suffix", SAMPLES)
def test_a_function_is_found_with_its_comment(suffix):
    source, signature = SAMPLES[suffix]
    (found,) = functions_in(source.replace("DOC", "Adds a number, é."), Path(f"a{suffix}"))
    assert (found.name, found.description) == ("add", "Adds a number, é.")
    assert found.signature == signature or (not signature and "add" in found.signature)
    assert "DOC" in "".join(source.split("\n")[found.start : found.body_start])
    assert found.body_start < found.end


@pytest.mark.parametrize("name", ["textwrap.py", "json/decoder.py", "fractions.py"])
def test_pythons_functions_are_those_that_its_own_parser_finds(name):
    source = (STANDARD_LIBRARY / name).read_text(encoding="utf-8")
    nodes = ast.parse(source).body
    nodes = [n for top in nodes for n in (top.body if isinstance(top, ast.ClassDef) else [top])]
    expected = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    found = list(functions_in(source, Path(name)))
    assert [each.name for each in found] == [node.name for node in expected]
    for function, node in zip(found, expected, strict=True):
        if docstring := ast.get_docstring(node):
            assert function.description.split()[:5] == inspect.cleandoc(docstring).split()[:5]
            assert function.body_start == node.body[0].end_lineno


def test_each_function_gives_one_request_and_they_are_of_many_kinds(code):
    found = prompts(code)
    assert len(found) == len(set(found)) == 60
    assert sum("Continue" in each for each in found) == 0
    assert sum("to return x times" in each for each in found) >= 10
    assert sum("```go\n// Scale" in each for each in found) >= 10
    assert sum("pkg/scale.go" in each for each in found) >= 10
    assert not any(str(code) in each for each in found)


def test_an_edited_file_keeps_the_requests_of_its_other_functions(code):
    before = prompts(code)
    group = read(code)[0].group
    (code / "pkg/scale.go").write_text("// New.\n" + go_file(step="y *= 2"), encoding="utf-8")
    assert prompts(code)[1:] == before[1:]
    assert read(code)[0].group == group


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_code_saved_on_windows_gives_the_same_requests(encoding, code):
    clean = prompts(code)
    (code / "pkg/scale.go").write_text(go_file(), encoding=encoding, newline="\r\n")
    assert prompts(code) == clean


@given(st.lists(st.text("ab {}", max_size=150), max_size=80))
def test_excerpts_never_overlap(lines):
    pieces = excerpt_pieces(lines, 100)
    rows = [row for piece in pieces for row in piece.body]
    assert rows == sorted(set(rows))
    assert all(len(piece.values["excerpt"]) <= 100 for piece in pieces)
    assert bool(pieces) == any(line.strip() and len(line) < 100 for line in lines)


def test_code_that_nests_very_deep_is_read(tmp_path):
    (tmp_path / "a.js").write_text("x = " + "[\n" * 5000 + "]\n" * 5000 + SAMPLES[".js"][0])
    assert prompts(tmp_path, templates=("{name}",)) == ["add"]


def test_a_commit_asks_for_its_change_to_the_function_as_it_was(tmp_path):
    commit(tmp_path, "Start", {"pkg/scale.go": go_file(3)})
    commit(tmp_path, "fix(scale): Double the result (#12)", {"pkg/scale.go": go_file(3, "y *= 2")})
    commit(tmp_path, "wip", {"pkg/scale.go": go_file(3, "y *= 3")})
    *functions, edit = read(tmp_path)
    assert len(functions) == 3
    assert edit.group == functions[0].group
    assert re.fullmatch(r".*scale.go commit \w{10}", edit.where)
    assert "y++" in edit.messages[0]["content"]

    old = go_file(1).partition("\n\n")[2].strip()
    template = ("{path}|{message}|{before}",)
    assert prompts(tmp_path, templates=template) == [f"pkg/scale.go|Double the result|{old}"]
    assert prompts(tmp_path / "pkg", templates=template) == [f"scale.go|Double the result|{old}"]
    shown = subprocess.check_output(["git", "show", "--format=", "HEAD~"], cwd=tmp_path).decode()
    (diff,) = prompts(tmp_path, templates=("{diff}",))
    assert shown.endswith(f"\n{diff}\n")


def test_history_gives_no_secret_and_nothing_of_files_that_are_left_out(tmp_path):
    secret = go_file(1, 'password := "horse7' + 'battery"')
    commit(tmp_path, "Start", {"a.go": secret, "vendor/b.go": go_file(2)})
    files = {"a.go": go_file(1), "vendor/b.go": go_file(2, "y = 0")}
    commit(tmp_path, "Take the login out", files)
    (only,) = read(tmp_path, skips := Skips())
    assert only.where.endswith("a.go line 3")
    assert skips.counts["it seems to hold a secret"] == 1


def test_a_secret_on_the_line_after_its_name_is_not_quoted_from_a_diff(tmp_path):
    commit(tmp_path, "Start", {"a.js": "run()\n"})
    commit(tmp_path, "Add the login", {"a.js": "const apiKey =\n  'zq81hd02" + "kfj391'\nrun()\n"})
    commit(tmp_path, "Take the login out", {"a.js": "run()\n"})
    assert prompts(tmp_path, templates=("{diff}", "{excerpt}")) == ["run()"]


def test_a_message_in_an_unknown_encoding_costs_only_its_commit(tmp_path):
    for n in range(2):
        commit(tmp_path, f"Add {n} to it", {"a.go": go_file(1, f"y += {n}")})
    (tmp_path / "a.go").write_text(go_file(1), encoding="utf-8")
    git(tmp_path, "-c", "i18n.commitEncoding=Windows-31J", "commit", "-qam", "Add none to it")
    assert prompts(tmp_path, templates=("{message}",)) == ["Add 1 to it"]


def test_a_signature_ends_before_the_comments_of_its_body():
    (found,) = functions_in("def add(a):  # One.\n    # Two.\n    return a\n", Path("a.py"))
    assert (found.signature, found.body_start) == ("def add(a)", 1)


@pytest.mark.parametrize(
    ("description", "task"),
    [
        ("Tidy fixes the order of names.", "fix the order of names"),
        ("Tidy has no effect on names.", ""),
        ("CORS Middleware for the app.", ""),
        ("Logger Middleware for the app.", ""),
    ],
)
def test_only_a_comment_that_tells_an_action_gives_a_task(description, task):
    assert task_in(description, "Tidy") == task


def test_a_shallow_clone_gives_the_commits_that_it_has(tmp_path):
    for n in range(4):
        commit(tmp_path / "full", f"Add {n} to it", {"a.go": go_file(1, f"y += {n}")})
    git(tmp_path, "clone", "-q", "--depth=2", (tmp_path / "full").as_uri(), "shallow")
    assert prompts(tmp_path / "shallow", templates=("{message}",)) == ["Add 3 to it"]


def test_a_damaged_history_is_named_and_the_code_is_still_read(tmp_path, capsys):
    for n in range(2):
        commit(tmp_path, f"Add {n} to it", {"a.go": go_file(1, f"y += {n}")})
    blob = subprocess.check_output(["git", "rev-parse", "HEAD~:a.go"], cwd=tmp_path, text=True)
    (tmp_path / ".git/objects" / blob[:2] / blob[2:].strip()).unlink()
    assert len(read(tmp_path)) == 1
    assert "cannot read all of the git history" in capsys.readouterr().err


def test_a_gap_is_a_few_lines_between_the_files_own_text(code):
    found = [each for each in read(code, infill_share=0.5) if each.is_completion]
    assert 20 <= len(found) <= 40
    for each in found:
        (message,) = each.messages
        gap = r"[^\n]*(\n[^\n]*){0,3}"
        assert re.search(re.escape(message["content"]) + gap + re.escape(each.suffix), go_file())


def test_what_inspect_writes_is_read_as_the_same_requests(code, tmp_path):
    made = read(code, infill_share=0.5)
    (tmp_path / "a.jsonl").write_text("\n".join(map(as_json, made)))
    for each, again in zip(made, read(tmp_path / "a.jsonl"), strict=True):
        assert (again.messages, again.suffix) == (each.messages, each.suffix)
        assert again.is_completion == each.is_completion


def test_a_target_without_a_template_gets_only_code_to_continue(code):
    found = prompts(code, raw=True)
    assert len(found) == 60
    assert all(each in go_file() for each in found)


def test_the_standard_library_gives_short_requests_unless_others_are_asked_for():
    assert RequestStyle().is_short(STANDARD_LIBRARY)
    assert not RequestStyle().is_short(STANDARD_LIBRARY / "json")
    assert not RequestStyle(code_requests="assistant").is_short(STANDARD_LIBRARY)


def test_the_users_system_prompt_and_templates_word_the_requests(cli, code, tmp_path):
    (tmp_path / "ours.yaml").write_text("- |-\n  {{é}} {name}\n  in {path}\n", encoding="utf-16")
    flags = "--system-prompt", "Be {brief}.", "--request-templates", tmp_path / "ours.yaml"
    first = cli("inspect", code, "--json", *flags).out.splitlines()[0]
    assert json.loads(first)["messages"] == [
        {"role": "system", "content": "Be {brief}."},
        {"role": "user", "content": "{é} Scale0\nin pkg/scale.go"},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- '{code}'\n- Fix {cod}", "Template 2 of .* unknown placeholder 'cod'"),
        ("- Fix {code.__class__}", "unknown placeholder"),
        ("- Fix {code:9999999999}", "unknown placeholder"),
        ("- Fix {code", "stray brace"),
        ("- Fix {path}", "needs placeholders"),
        ("- Fix {code} {message}", "needs placeholders"),
        ("- Fix: {code}", "Template 1 of .* is not a string"),
        ("Fix {code}", "no list of templates"),
        ("- a\n- 'b\n", "line 3 is not valid YAML"),
    ],
)
def test_a_bad_template_is_refused_by_name(text, message, cli, code, tmp_path):
    (tmp_path / "ours.yaml").write_text(text)
    flags = "--request-templates", tmp_path / "ours.yaml"
    assert re.search(message, cli("inspect", code, *flags, status=2).err)


def test_wording_that_applies_to_nothing_is_named(cli, code, repository, tmp_path):
    (tmp_path / "ours.yaml").write_text("- '{message}'")
    flags = "--request-templates", tmp_path / "ours.yaml"
    assert "fills the placeholders" in cli("inspect", code, *flags, status=2).err
    shown = cli("inspect", repository / "data/chats.jsonl", "--system-prompt", "Hi")
    assert "apply only to source code" in shown.err


def test_a_run_folder_keeps_the_requests_that_it_began_with(cli, code, target_folder, tmp_path):
    out = tmp_path / "run"
    command = "prepare", "--target", target_folder, "--data", code, "--out", out
    limits = "--max-new-tokens", 4, "--max-prompts", 4
    cli(*command, *limits, "--code-requests", "short")
    manifest = (out / "data/manifest.json").read_text()
    cli(*command, *limits)
    assert (out / "data/manifest.json").read_text() == manifest
    refused = cli(*command, *limits, "--code-requests", "assistant", status=2)
    assert "code_requests was 'short'" in refused.err
    assert "system_prompt was None" in cli(*command, "--system-prompt", "Hi", status=2).err
