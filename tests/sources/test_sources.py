import csv
import gzip
import io
import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.config import ColumnSettings
from blockdraft.errors import InputError
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.example import Skips
from blockdraft.sources.files import json_documents, text_files
from blockdraft.sources.reading import read_source
from blockdraft.sources.records import hub_records
from tests import tiny

PAIRS = [('Why does f("é"; 1) fail?', "Use a comma."), ("排序\n[3, 1]", "007")]
ROWS = [{"prompt": prompt, "response": answer} for prompt, answer in PAIRS]
CHATS = [tiny.chat(*pair) for pair in PAIRS]


def read(path, **columns):
    found = read_source(str(path), ColumnSettings(**columns), RequestStyle(), Skips())
    return [{"messages": conversation.messages} for conversation in found]


def lines(records, end="\n"):
    return "".join(json.dumps(record, ensure_ascii=False) + end for record in records)


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def logged(prompt, answer):
    choice = {"message": {"role": "assistant", "content": answer}}
    return {"request": tiny.chat(prompt), "response": {"choices": [choice]}}


def sharegpt(prompt, answer):
    return {"conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": answer}]}


FILES = {
    "chats.jsonl": lines(CHATS).encode(),
    "windows.jsonl": lines(CHATS, "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": lines(CHATS).encode("utf-16"),
    "PACKED.JSONL.GZ": gzip.compress(lines(CHATS).encode(), mtime=0),
    "array.json": json.dumps(CHATS, indent=2).encode(),
    "one-line.json": json.dumps(CHATS).encode("utf-16"),
    "indented.jsonl": "".join(json.dumps(each, indent=2) for each in CHATS).encode(),
    "wrapped.json": json.dumps({"version": 1, "Data": CHATS}, indent=1).encode(),
    "packed.jsonl": gzip.compress(lines(CHATS).encode("utf-16")),
    "lists.jsonl": lines(each["messages"] for each in CHATS).encode(),
    "chats.txt": lines(CHATS, "\n\n").encode(),
    "json-cells.csv": table(
        [("messages",), *([json.dumps(c["messages"])] for c in CHATS)]
    ).encode(),
    "pandas.csv": table([("", "messages"), *((0, c["messages"]) for c in CHATS)]).encode(),
    "log.tsv": table(
        [("request", "response"), *(map(json.dumps, logged(*pair).values()) for pair in PAIRS)],
        "\t",
    ).encode(),
    "banner.jsonl": f"[INFO] started\n{lines(CHATS)}".encode(),
    "rotated.jsonl": ('["x"]}, "r": 1}\n' + lines(CHATS)).encode(),
    "cut-first.jsonl": ('{"prompt": "a",\n\n' + lines(CHATS)).encode(),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}).encode(),
    "pandas.json": Dataset.from_list(ROWS).to_pandas().to_json().encode(),
    "titled.csv": ("Our prompt, text, and answers\n" + table([ROWS[0], *PAIRS])).encode(),
    "title-as-wide.csv": table([("Prompts", " of March"), (), ROWS[0], *PAIRS]).encode(),
    "lines.json": lines(ROWS).encode(),
    "log.jsonl": lines(logged(*pair) for pair in PAIRS).encode(),
    "sharegpt.jsonl": lines(sharegpt(*pair) for pair in PAIRS).encode(),
    "alpaca.jsonl": lines({"instruction": p, "input": "", "output": a} for p, a in PAIRS).encode(),
    "commas.csv": table([("prompt", "response"), *PAIRS]).encode(),
    "typed.csv": '```\nprompt, response\n"{}", {}\n"{}", "{}"\n```\n'.format(
        *(text.replace('"', '""') for pair in PAIRS for text in pair)
    ).encode(),
    "excel.csv": table([("Export",), (" Prompt", "Response"), *PAIRS], ";").encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_conversations_however_it_was_saved(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == CHATS


def test_parquet_and_folders_that_datasets_saved_are_read(tmp_path):
    pq.write_table(pa.Table.from_pylist(CHATS), tmp_path / "chats.parquet")
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    (tmp_path / "a.parquet.gz").write_bytes(
        gzip.compress((tmp_path / "chats.parquet").read_bytes())
    )
    assert read(tmp_path / "chats.parquet") == read(tmp_path / "saved") == CHATS
    assert read(tmp_path / "a.parquet.gz") == CHATS


def test_an_array_is_read_in_pieces_and_its_records_keep_their_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(json_documents, "READ_AT_ONCE", 7)
    (tmp_path / "a.json").write_text(
        f"[\n{lines([CHATS[0], 5, CHATS[1]], ',' + chr(10))}]", "utf-8"
    )
    assert read(tmp_path / "a.json") == CHATS
    assert "a.json line 3 (record 2): an object was expected" in capsys.readouterr().err


@pytest.mark.parametrize("form", ['{{"prompt": "a"}}\n{{"prompt": "{}"}}', '["a",\n"{}"]'])
def test_a_record_past_the_limit_is_refused_by_its_line(form, tmp_path):
    (tmp_path / "a.json").write_text(form.format("a" * 2 * text_files.MAX_RECORD))
    with pytest.raises(InputError, match="line 2 starts a record of over 67,108,864 characters"):
        read(tmp_path / "a.json")


def test_a_pipe_is_refused_since_a_file_is_opened_more_than_once(tmp_path):
    os.mkfifo(tmp_path / "a.jsonl")
    with pytest.raises(InputError, match="is a pipe"):
        read(tmp_path / "a.jsonl")


@settings(max_examples=300)
@given(
    name=st.sampled_from([*FILES, "a.parquet"]),
    edits=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 9), st.binary(max_size=3))),
)
def test_a_damaged_file_is_read_or_refused(name, edits, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / name
    pq.write_table(pa.Table.from_pylist(CHATS), path)
    content = bytearray(FILES.get(name) or path.read_bytes())
    for place, length, new in edits:
        place %= len(content) + 1
        content[place : place + (length if name in FILES else len(new))] = new
    path.write_bytes(content)
    try:
        assert all(each["messages"] for each in read(path))
    except InputError as error:
        assert name in str(error)


def test_a_split_is_loaded_through_datasets(tmp_path):
    tiny.write_jsonl(tmp_path / "train.jsonl", ROWS[:1])
    tiny.write_jsonl(tmp_path / "test.jsonl", ROWS[1:])
    assert [record for _, record in hub_records(str(tmp_path))] == ROWS[:1]
    assert [record for _, record in hub_records(f"{tmp_path}:test")] == ROWS[1:]


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1)


@given(pairs=st.lists(st.tuples(TEXT.filter(str.strip), TEXT), min_size=1, max_size=4))
def test_any_text_survives_both_a_table_and_json(pairs, tmp_path_factory):
    folder, chats = tmp_path_factory.mktemp("text"), [tiny.chat(*pair) for pair in pairs]
    (folder / "a.csv").write_bytes(table([("prompt", "response"), *pairs]).encode())
    (folder / "a.jsonl").write_bytes(lines(chats).encode())
    assert read(folder / "a.csv") == read(folder / "a.jsonl") == chats


def test_a_log_that_is_still_being_written_loses_only_its_last_line(tmp_path, capsys):
    (tmp_path / "log.jsonl").write_bytes((lines(CHATS) + '{"prompt": "排').encode()[:-1])
    assert read(tmp_path / "log.jsonl") == CHATS
    assert "log.jsonl line 3: it is not valid JSON" in capsys.readouterr().err


def test_unknown_columns_are_listed_and_can_be_named(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"q": p, "a": a} for p, a in PAIRS])
    with pytest.raises(InputError, match=r"it has: q, a\. Name one with --prompt-column"):
        read(path)
    assert read(path, prompt_column="q", answer_column="a") == CHATS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.jsonl", b"\n", "holds no records"),
        ("header.csv", b"prompt,response\n", "holds no records"),
        ("latin.jsonl", '{"prompt": "é"}\n'.encode("latin-1"), "it is not UTF-8"),
        ("latin.json", '[\n{"prompt": "é"}]'.encode("latin-1"), "it is not UTF-8"),
        ("deep.json", b"[\n" + b"[" * 10**6, "line 2 nests deeper than 100"),
        ("deep.jsonl", b'{"prompt": "a", "x": ' + b"[" * 200 + b"]" * 200 + b"}", "nests deeper"),
        ("quote.csv", b'prompt\na\n"b\nc\nd\n', "line 3 has a broken quote"),
        ("data.csv", b"id,type,query\n1,question,Why\n2,task,Go\n", "it has: id, type, query"),
        ("ids.jsonl", b'{"prompt": [1, 2]}', "its prompt is not text"),
        ("none.jsonl", b'{"messages": []}', "its prompt is not text"),
        ("out.jsonl", b'{"custom_id": "a", "response": {}}', "Name a folder with both files"),
        ("cut.json", b'[\n{"prompt": "a"},\n{"pro', "line 3 is not valid JSON"),
        ("cut.jsonl.gz", FILES["PACKED.JSONL.GZ"][:30], "it is cut short"),
        ("bad.jsonl.gz", FILES["PACKED.JSONL.GZ"][:10] + b"\xff" * 99, "Export it again"),
        ("bad.jsonl.xz", b"\xfd7zXZ\0" + b"\xff" * 99, "Export it again"),
        ("logs.tar.gz", gzip.compress(b"a.jsonl", mtime=0), "Unpack it"),
        ("fake.xlsx", b"PK", "Export it again"),
        ("twice.csv", b"prompt,response,Prompt\na,b,c\n", "has 2 columns called prompt"),
        ("twice.csv", b"prompt,response,response\na,b,c\n", "has 2 columns called response"),
        ("fake.parquet", b"PAR1", "Export it again"),
    ],
)
def test_an_unreadable_file_is_named_with_the_reason(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_every_sample_input_is_read(repository, capsys):
    samples = [path for path in (repository / "data").iterdir() if path.suffix != ".md"]
    assert len(samples) >= 4
    assert all(read(path) for path in samples)
    assert "skipped" not in capsys.readouterr().err


def test_a_run_folder_among_the_logs_is_not_read_as_data(trained, tmp_path):
    tiny.write_jsonl(tmp_path / "log.jsonl", CHATS)
    shutil.copytree(trained, tmp_path / "runs/default")
    assert read(tmp_path) == CHATS


def test_logs_beside_code_are_not_left_out_silently(tmp_path, capsys):
    tiny.write_jsonl(tmp_path / "log.jsonl", CHATS)
    (tmp_path / "fetch.sh").write_text("echo hi\n")
    (tmp_path / "pyproject.toml").touch()
    assert len(read(tmp_path)) == 1
    assert "without its 1 data files" in capsys.readouterr().err


def test_rotated_logs_are_read_and_other_files_are_named(tmp_path, capsys):
    for name, chat in zip(("a.jsonl", "a.jsonl.2026-01-01_00"), CHATS, strict=True):
        tiny.write_jsonl(tmp_path / name, [chat])
    (tmp_path / "b.jsonl.7z").write_bytes(b"\0")
    assert read(tmp_path) == CHATS
    assert "without its 1 other files" in capsys.readouterr().err


def test_a_tsv_need_not_quote(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tresponse\n"Hi" in French?\tSalut\n')
    assert read(tmp_path / "a.tsv") == [tiny.chat('"Hi" in French?', "Salut")]


def test_an_array_may_hold_whatever_python_writes(tmp_path):
    prompt = "Half an emoji: \ud83d"
    record = {"prompt": prompt, "scores": [float("nan"), float("-inf")], "id": 2**70}
    (tmp_path / "a.json").write_text(json.dumps([record], indent=2))
    assert read(tmp_path / "a.json") == [tiny.chat(prompt)]
