import pytest

from blockdraft.config import ColumnSettings
from blockdraft.data.example import Skips
from blockdraft.data.repository import task_of
from blockdraft.data.sources import read_source

MODULE = "".join(
    f'def scale_{n}(x):\n    """Returns x times {n}, café style."""\n'
    f"    y = x * {n}\n    y += 0\n    return y\n\n\n"
    for n in range(60)
)


def requests(folder, raw=False):
    found = read_source(str(folder), ColumnSettings(), raw, Skips())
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
