import csv
import gzip
import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.config import ColumnSettings
from blockdraft.data.example import Skips
from blockdraft.data.records import hub_records
from blockdraft.data.sources import read_source
from blockdraft.errors import InputError
from tests import tiny

PAIRS = [('Why does f("é"; 1) fail?', "Use a comma."), ("排序\n[3, 1]", "007")]
ROWS = [{"prompt": prompt, "response": answer} for prompt, answer in PAIRS]
CHATS = [tiny.chat(*pair) for pair in PAIRS]


def read(path, **columns):
    found = read_source(str(path), ColumnSettings(**columns), False, Skips())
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
    "PACKED.JSONL.GZ": gzip.compress(lines(CHATS).encode()),
    "array.json": json.dumps(CHATS, indent=2).encode(),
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
    assert read(tmp_path / "chats.parquet") == read(tmp_path / "saved") == CHATS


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
    (tmp_path / "log.jsonl").write_text(lines(CHATS) + '{"messages": [{"ro', encoding="utf-8")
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
        ("latin.jsonl", '{"prompt": "é"}\n'.encode("latin-1"), "not UTF-8"),
        ("cut.json", b'[\n{"prompt": "a"},\n{"pro', "line 3 is not valid JSON"),
        ("cut.jsonl.gz", FILES["PACKED.JSONL.GZ"][:-20], "Export it again"),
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
    assert len(read(tmp_path)) == 1
    assert "without its 1 data files" in capsys.readouterr().err
