"""Which folders are logs and which are repositories, and which of their files are read."""

import bz2
import gzip
import json
import lzma

import pytest

from blockdraft.config import ColumnSettings
from blockdraft.errors import InputError
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.example import Skips
from blockdraft.sources.reading import read_source
from tests import tiny

SCRIPT = "import sys\n\nprint(sys.argv)\n"
STATS = "day,requests\n1,20\n"


def log(prompt):
    return json.dumps(tiny.chat(prompt, "Yes.")) + "\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def prompts_in(folder):
    found = read_source(str(folder), ColumnSettings(), RequestStyle(), Skips())
    return [conversation.messages[0]["content"] for conversation in found]


LOG_FOLDERS = {
    "json and a script": {"a.json": log("a"), "b.json": log("b"), "fetch.py": SCRIPT},
    "json and a long script": {"a.json": log("a"), "b.json": log("b"), "fetch.py": SCRIPT * 99},
    "one log and two scripts": {"a.jsonl": log("a") + log("b"), "a.sh": "ls\n", "b.py": SCRIPT},
    "ignored logs and a script in git": {
        ".git/HEAD": "",
        ".gitignore": "*.jsonl",
        "a.jsonl": log("a") + log("b"),
        "fetch.py": SCRIPT,
    },
    "a script for each run": {
        **{f"{name}/run.traj": log(name) for name in "ab"},
        **{f"{name}/eval.sh": "ls\n" for name in "ab"},
        **{f"{name}/run.patch": "--- a\n" for name in "ab"},
        **{f"{name}/debug.log": "started\n" for name in "ab"},
    },
    "statistics first": {"0-stats.csv": STATS, "a.jsonl": log("a"), "b.jsonl": log("b")},
    "statistics and json": {"a.json": log("a"), "b.json": log("b"), "stats.csv": STATS},
    "statistics and log files": {"a.log": log("a"), "a.log.1": log("b"), "stats.csv": STATS},
    "trajectories and one jsonl": {
        "a.traj.json": log("a"),
        "b.jsonl": log("b"),
        "config.json": '{"input": "a.traj.json"}',
        "names.json": '["c", "d"]',
    },
    "a usage report": {"a.jsonl": log("a") + log("b"), "usage.csv": "day,input,output\n1,482,91\n"},
    "settings with a prompt": {
        "a.jsonl": '{"prompt": "a"}',
        "b.json": '[{"prompt": "b", "answer": "Yes."}]',
        "config.json": '{"model": "m", "prompt": "You are helpful"}',
    },
    "one request in each json": {
        **{f"{name}.json": json.dumps({"prompt": name}) for name in "ab"},
        "stats.csv": STATS,
    },
    "shards": {
        "0.jsonl.gz": gzip.compress(b""),
        "1.jsonl.bz2": bz2.compress(log("a").encode()),
        "1.jsonl.2.xz": lzma.compress(b""),
        "2.jsonl.1.xz": lzma.compress(log("b").encode()),
    },
    "damaged files": {
        "0.parquet": "PAR1",
        "a.json": f"[\n{log('a')},\n" + '{"messa',
        "b.jsonl": log("b"),
    },
    "sessions of a coding agent": {
        "-home-me-app/a.jsonl": log("a"),
        "-home-me-app/a/subagents/agent-1.jsonl": log("b"),
        "-home-me-app/a/subagents/agent-1.meta.json": '{"agentType": "Explore"}',
        "-home-me-app/a/tool-results/1.txt": "output\n",
        "-home-me-app/memory/MEMORY.md": "notes\n",
    },
}


@pytest.mark.parametrize("name", LOG_FOLDERS)
def test_a_folder_of_logs_gives_all_its_logs_and_nothing_else(name, tmp_path):
    write(tmp_path, LOG_FOLDERS[name])
    assert sorted(prompts_in(tmp_path)) == ["a", "b"]


FIXTURES = {f"tests/{number}.json": log("fixture") for number in range(12)}
REPOSITORIES = {
    "a build file": {"package.json": "{}", "index.js": "run();\n", **FIXTURES},
    "git": {".git/HEAD": "", **{f"{name}.py": SCRIPT for name in "abcd"}, **FIXTURES},
    "translations": {"a.py": SCRIPT, **{f"{n}.json": '{"text": "Hi"}' for n in range(12)}},
    "more code than logs": {**{f"{name}.py": SCRIPT for name in "abcd"}, "a.json": log("a") * 99},
    "a table": {"a.py": SCRIPT, "stats.csv": STATS * 99},
}


@pytest.mark.parametrize("name", REPOSITORIES)
def test_a_repository_with_many_data_files_stays_a_repository(name, tmp_path):
    write(tmp_path, REPOSITORIES[name])
    found = list(read_source(str(tmp_path), ColumnSettings(), RequestStyle(), Skips()))
    assert {each.where.rpartition(" line ")[0][-3:] for each in found} <= {".py", ".js"}


def test_json_logs_in_a_repository_are_named(tmp_path, capsys):
    write(tmp_path, REPOSITORIES["a build file"])
    prompts_in(tmp_path)
    assert "is read as source code, without its 13 data files" in capsys.readouterr().err


def test_logs_with_a_vague_column_beside_a_script_are_named(tmp_path, capsys):
    write(tmp_path, {"export.py": SCRIPT, **{f"{n}.json": '{"input": "Why?"}' for n in range(5)}})
    prompts_in(tmp_path)
    assert "is read as source code, without its 5 data files" in capsys.readouterr().err


def test_a_file_that_a_folder_loses_is_named(tmp_path, capsys):
    write(tmp_path, LOG_FOLDERS["damaged files"] | {"stats.csv": STATS})
    prompts_in(tmp_path)
    warnings = capsys.readouterr().err
    assert "0.parquet: it cannot be read" in warnings
    assert "a.json from line 4 on: it is not valid JSON" in warnings
    assert "stats.csv: it has no known prompt column; it has: day, requests" in warnings


def test_a_folder_without_a_prompt_column_is_refused_with_the_columns(tmp_path):
    write(tmp_path, {"a.csv": STATS, "b.csv": STATS})
    with pytest.raises(InputError, match=r"a\.csv has no known prompt column; it has: day"):
        prompts_in(tmp_path)


@pytest.mark.parametrize("named", [".", "snapshots/new"])
def test_links_to_data_files_are_read_once(named, tmp_path, capsys):
    write(tmp_path, {"blobs/0a1b": log("a"), "blobs/2c3d": log("b")})
    links = {"new/a.jsonl": "0a1b", "new/b.jsonl": "2c3d", "old/a.jsonl": "0a1b"}
    for name, blob in links.items():
        link = tmp_path / "snapshots" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(f"../../blobs/{blob}")
    assert prompts_in(tmp_path / named) == ["a", "b"]
    assert not capsys.readouterr().err
