import json
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.config import ColumnSettings
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.code.short import TOP_LEVEL_BREAK
from blockdraft.sources.code.tasks import task_of
from blockdraft.sources.example import Skips
from blockdraft.sources.reading import read_source

MODULE = "".join(
    f'def scale_{n}(x):\n    """Returns x times {n}, café style."""\n'
    f"    y = x * {n}\n    y += 0\n    return y\n\n\n"
    for n in range(60)
)


def requests(folder, raw=False):
    found = read_source(str(folder), ColumnSettings(), RequestStyle(raw, "short"), Skips())
    return [conversation.messages[0]["content"] for conversation in found]


def test_functions_become_varied_instructions_and_completions(tmp_path):
    (tmp_path / "a.py").write_text(MODULE, encoding="utf-8")
    found = requests(tmp_path)
    assert len(found) == 61
    assert len({request[:8] for request in found}) >= 8
    assert any(r.startswith("Write a Python function to return x times") for r in found)
    assert any(r.startswith("Complete this function:\n```python\ndef scale_") for r in found)
    assert found[-1].startswith("Continue this Python file")


def test_a_target_without_a_template_gets_only_code_to_continue(tmp_path):
    (tmp_path / "a.py").write_text(MODULE, encoding="utf-8")
    assert all(request in MODULE for request in requests(tmp_path, raw=True))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_code_saved_on_windows_gives_the_same_requests(encoding, newline, tmp_path):
    (tmp_path / "clean.py").write_text(MODULE, encoding="utf-8")
    (tmp_path / "other.py").write_text(MODULE, encoding=encoding, newline=newline)
    assert requests(tmp_path / "other.py") == requests(tmp_path / "clean.py")


def test_only_the_owners_readable_code_is_used(tmp_path, capsys):
    for name in ("src/main.rs", ".git/x.py", "node_modules/x.js", "env/x.py", "env/pyvenv.cfg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"// {name}\nfn main() {{}}\n")
    (tmp_path / "old.py").write_text("print 'Python 2'\n")
    (tmp_path / "binary.c").write_bytes(b"\x00\x01")
    (tmp_path / "link.py").symlink_to(tmp_path / ".git/x.py")
    old, rust = requests(tmp_path)
    assert "print 'Python 2'" in old
    assert "Continue this Rust file" in rust
    assert "binary.c: it is not readable text" in capsys.readouterr().err


@given(st.text(" \n\ta", max_size=30))
def test_an_excerpt_starts_after_blank_lines_at_an_unindented_one(code):
    starts = [match.end() for match in TOP_LEVEL_BREAK.finditer(code) if match[1]]
    assert starts == [match.end() for match in re.finditer(r"\n\s*\n(?=\S)", code)]


def test_trailing_blank_lines_are_searched_once():
    assert len(TOP_LEVEL_BREAK.findall("a" + "\n" * 20_000)) == 1


@pytest.mark.parametrize(
    ("docstring", "task"),
    [
        ("Copies the file\n  to a folder. Then more.", "copy the file to a folder"),
        ("Process all the items.", "process all the items"),
        ("Matches one of the names", "match one of the names"),
        ("The name of this node.", None),
    ],
)
def test_a_docstring_becomes_a_task(docstring, task):
    assert task_of(docstring) == task


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text or f"// {name}\n")


def files_read(folder):
    found = read_source(str(folder), ColumnSettings(), RequestStyle(), skips := Skips())
    return {Path(each.where.rpartition(" line ")[0]) for each in found}, skips.counts


@pytest.mark.parametrize("named", [".", "src"])
def test_the_files_read_are_those_that_git_would_add(named, tmp_path):
    names = "a.c gen.c out/a.c src/a.c src/gen.c src/out/a.c src/x.go src/keep.go src/deep/y.go b.c"
    write(tmp_path, dict.fromkeys([*names.split(), "src/b.c", "src/tmp/keep.go", "src/é [1].c"]))
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    rules = {
        ".gitignore": "# note\r\n/gen.c\r\nout/\r\n*.go\r\nsrc/tmp\n\\\n",
        "src/.gitignore": "!keep.go",
    }
    write(tmp_path, rules | {".git/info/exclude": "b.c"})
    command = "git", "ls-files", "-zo", "--exclude-standard", "*.c", "*.go"
    listed = subprocess.check_output(command, cwd=tmp_path / named, text=True).split("\0")[:-1]
    assert files_read(tmp_path / named)[0] == {tmp_path / named / name for name in listed}


def test_an_ignored_folder_that_the_user_names_is_read_and_so_are_ignored_logs(tmp_path):
    log = json.dumps({"prompt": "Hi"})
    write(
        tmp_path,
        {".git/HEAD": "", ".gitignore": "/out\n*.jsonl", "out/a.c": "", "logs/a.jsonl": log},
    )
    assert files_read(tmp_path / "out")[0] == {tmp_path / "out/a.c"}
    assert requests(tmp_path / "logs") == ["Hi"]


def test_secrets_generated_code_and_links_out_are_skipped_and_counted(tmp_path):
    secrets = {
        "credentials.py": "",
        "pem.go": "-----BEGIN RSA " + "PRIVATE KEY-----",
        "cloud.js": "login('AKIA" + "X" * 16 + "')",
        "settings.py": "DB_PASSWORD = 'horse7" + "battery'",
        "typed.py": 'token: str = "a8f7d6' + 'c5b4a39281"',
        "run.sh": "export DB_PASSWORD=Xy7abc" + "def9912\n",
        "url.rb": "connect('postgres://app:" + "s3cret-value@db/app')",
    }
    own = {"reset_password.py": "pad_token = '<extra_id_0>'\npassword = os.environ['PASSWORD_1']\n"}
    generated = {"a.min.js": "", "api.go": "// Code generated by protoc. DO NOT EDIT."}
    write(tmp_path / "repo", secrets | own | generated | {"Third-Party/a.c": "", ".env": ""})
    write(tmp_path, {"outside/a.c": ""})
    (tmp_path / "repo/folder").symlink_to(tmp_path / "outside")
    (tmp_path / "repo/file.c").symlink_to("../outside/a.c")
    (tmp_path / "repo/circle.c").symlink_to("circle.c")
    assert files_read(tmp_path / "repo") == (
        {tmp_path / "repo/reset_password.py"},
        {
            "it seems to hold a secret": 7,
            "it is generated code": 2,
            "it is vendored code": 1,
            "it is a link that leaves the folder": 2,
        },
    )


def test_a_language_that_is_not_listed_is_read_too(tmp_path):
    others = dict.fromkeys(["README.md", "package.json", "key.pem", "build.sh"])
    write(tmp_path, others | {"a.gleam": "", "b.gleam": ""} | {f"{n}.png": "\0" for n in range(3)})
    assert {path.name for path in files_read(tmp_path)[0]} == {"a.gleam", "b.gleam", "build.sh"}
