"""Compression, encodings, damage, workbooks and columns."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import zlib

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from blockdraft.config import ColumnSettings
from blockdraft.errors import InputError
from blockdraft.sources import reading
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.example import Skips
from blockdraft.sources.files import json_documents, json_files, text_files
from blockdraft.sources.reading import read_source
from tests import tiny

PAIRS = [("Grüße, café", "5 €"), ("Why\nnot?", "It\u2019s “fine”"), ("Où est-ce?", "007")]
ROWS = [{"prompt": prompt, "response": answer} for prompt, answer in PAIRS]
CHATS = [tiny.chat(*pair) for pair in PAIRS]


def read(path, **names):
    found = read_source(str(path), ColumnSettings(**names), RequestStyle(), Skips())
    return [{"messages": conversation.messages} for conversation in found]


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def as_json(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def table(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


TEXTS = {
    "a.jsonl": "".join(as_json(row) + "\n" for row in ROWS),
    "a.json": as_json(ROWS, indent=1),
    "line.json": as_json(ROWS),
    "export.json": as_json({"version": 1, "data": ROWS, "total": 3}),
    "a.csv": table(ROWS[0], *PAIRS),
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("kind", ["gz", "bz2", "xz", "zst"])
def test_a_compressed_file_is_read_by_its_content(name, kind, tmp_path):
    packed = tmp_path / f"{name}.{kind}"
    with xopen(packed, "wb", threads=0) as file:
        file.write(TEXTS[name].encode())
    assert read(packed) == CHATS
    assert read(packed.rename(tmp_path / name)) == CHATS
    assert read(saved(packed, TEXTS[name])) == CHATS  # a browser has unpacked it


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_archives_that_were_joined_are_read_to_the_end(compress, tmp_path):
    assert read(saved(tmp_path / "a.jsonl", compress(TEXTS["a.jsonl"].encode()) * 2)) == CHATS * 2


@pytest.mark.parametrize("name", TEXTS)
def test_a_cut_archive_gives_its_whole_records_and_a_warning(name, tmp_path, capsys):
    packer = zlib.compressobj(wbits=31)
    written = TEXTS[name].partition("07")[0].encode()  # within the last answer
    content = packer.compress(written) + packer.flush(zlib.Z_SYNC_FLUSH)
    assert read(saved(tmp_path / f"{name}.gz", content)) == CHATS[:2]
    assert f"{name}.gz: it is cut short" in capsys.readouterr().err


def test_a_large_cut_archive_gives_every_line_that_zlib_can_unpack(tmp_path):
    text = "".join(f"Question {number**3}\n" for number in range(3000))
    content = gzip.compress(text.encode())[:-500]
    *whole, _ = zlib.decompressobj(wbits=31).decompress(content).decode().split("\n")
    assert read(saved(tmp_path / "a.txt.gz", content)) == [tiny.chat(line) for line in whole]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_bad_byte_in_a_table_refuses_nothing_and_is_announced(name, encoding, tmp_path, capsys):
    content = "prompt\nWhy?\nHow?\n".encode(encoding).replace(b"Why", b"Why\xff")
    assert read(saved(tmp_path / name, content))[-2:] == [tiny.chat("Whyÿ?"), tiny.chat("How?")]
    assert "has a damaged byte" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("name", [name for name in TEXTS if "json" in name])
@pytest.mark.parametrize(("damaged", "word"), [(0, b"caf"), (1, b"Why")])
def test_a_bad_byte_costs_its_record_alone(damaged, word, name, encoding, tmp_path, capsys):
    content = TEXTS[name].encode(encoding).replace(word, word + b"\xff")
    assert read(saved(tmp_path / name, content)) == CHATS[:damaged] + CHATS[damaged + 1 :]
    warning = capsys.readouterr().err
    assert f"{name} line" in warning
    assert "it is not UTF-8 text" in warning


@pytest.mark.parametrize("prompt", ["café", "É", "5 €", "It\u2019s", "½ ± ¾", "„Gruß“ für Zoë"])
@pytest.mark.parametrize("plain_rows", [0, 30])
def test_windows_1252_is_read_in_tables_and_plain_text(prompt, plain_rows, tmp_path, capsys):
    prompts = ["Plain words " * 700 + "end"] * plain_rows + [prompt]
    text = "".join(f"{each}\r\n" for each in prompts)
    expected = [tiny.chat(each) for each in prompts]
    assert read(saved(tmp_path / "a.csv", f"prompt\r\n{text}".encode("cp1252"))) == expected
    assert read(saved(tmp_path / "a.txt", text.encode("cp1252"))) == expected
    assert capsys.readouterr().err.count("is read as Windows-1252") == 2


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_clean_ascii_file_prints_nothing(name, tmp_path, capsys):
    header = "prompt\n" if name == "a.csv" else ""
    assert read(saved(tmp_path / name, header + "Why not?\n")) == [tiny.chat("Why not?")]
    assert not capsys.readouterr().err


def test_ascii_may_go_on_as_utf8_after_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "WINDOWS_SAMPLE", 64)
    assert read(saved(tmp_path / "a.txt", "Why not?\n" * 20 + "café\n"))[-1] == tiny.chat("café")


@pytest.mark.parametrize("form", ["numbered", "lists"])
def test_a_missing_prompt_in_a_table_by_columns_costs_one_row(form, tmp_path, capsys):
    frame = pd.DataFrame([ROWS[0], {"response": "Lost"}, *ROWS[1:]])
    text = frame.to_json() if form == "numbered" else json.dumps(frame.to_dict("list"))
    assert read(saved(tmp_path / "a.json", text)) == CHATS
    assert "item 2: it has no prompt" in capsys.readouterr().err


def test_a_table_by_columns_may_hold_messages(tmp_path):
    assert read(saved(tmp_path / "a.json", pd.DataFrame(CHATS).to_json())) == CHATS


def test_text_that_names_another_encoding_is_still_utf8(tmp_path):
    prompt = "<meta charset='windows-1252'> café"
    assert read(saved(tmp_path / "a.txt", prompt)) == [tiny.chat(prompt)]


def test_utf16_without_its_mark_is_no_prompt(tmp_path):
    with pytest.raises(InputError, match="it is not UTF-8 text"):
        read(saved(tmp_path / "a.txt", "Why not?".encode("utf-16-le")))


def test_a_workbook_gives_the_rows_of_its_visible_sheets(tmp_path, capsys):
    book = openpyxl.Workbook()
    sheets = {
        "Notes": [["Made in May"]],
        "May": [[], [None, "Our prompts"], [None, *ROWS[0]], *([None, *pair] for pair in PAIRS)],
        "June": [["Answer", "Question"], [42, "Half of 84?"], [datetime.date(2026, 6, 1), "When?"]],
        "Old": [["prompt"], ["Hidden"]],
    }
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book["Old"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    found = list(read_source(str(tmp_path / "a.xlsx"), ColumnSettings(), RequestStyle(), Skips()))
    assert found[0].where.endswith("a.xlsx sheet May row 4")
    assert "sheet Notes: it has no known prompt column" in capsys.readouterr().err
    june = [tiny.chat("Half of 84?", "42"), tiny.chat("When?", "2026-06-01")]
    assert [{"messages": each.messages} for each in found] == CHATS + june
    with pytest.raises(InputError, match=r"a\.xlsx has no known prompt column; it has: Made in"):
        read(tmp_path / "a.xlsx", prompt_column="query")


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(json_documents, "READ_AT_ONCE", 16)
    monkeypatch.setattr(json_documents, "MAX_RECORD", 400)
    for module in (json_documents, json_files):
        monkeypatch.setattr(module, "LARGE_EXPORT", 100)


@pytest.mark.parametrize("indent", [None, 1])
def test_an_export_may_be_larger_than_the_largest_record(indent, small_limits, tmp_path):
    export = {"meta": {"page": [1]}, "Data": CHATS * 20, "total": 1234567, "next": {"url": "]}"}}
    assert read(saved(tmp_path / "a.json", as_json(export, indent=indent))) == CHATS * 20
    pages = f"{as_json(export, indent=indent)}\n" * 2
    assert read(saved(tmp_path / "a.json", pages)) == CHATS * 40


def test_a_large_record_with_a_list_of_its_own_stays_one_record(small_limits, tmp_path):
    record = {"prompt": "Sum these", "data": ["1"] * 40}
    assert read(saved(tmp_path / "a.json", as_json(record, indent=0))) == [tiny.chat("Sum these")]


@pytest.mark.parametrize("copies", [1, 20])
def test_rows_that_are_lists_take_the_names_of_their_columns(copies, small_limits, tmp_path):
    pd.DataFrame(ROWS * copies).to_json(tmp_path / "a.json", orient="split", index=False)
    assert read(tmp_path / "a.json") == CHATS * copies


@given(piece=st.integers(1, 40), large=st.integers(40, 400), indent=st.sampled_from([None, 0, 2]))
def test_where_the_pieces_of_a_document_end_changes_nothing(piece, large, indent, tmp_path_factory):
    export = as_json({"id": 1.5e-07, "rows": ROWS, "total": -1.25e100}, indent=indent)
    path = saved(tmp_path_factory.getbasetemp() / "a.json", f"// Ours\n```json\n{export}\n```")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_documents, "READ_AT_ONCE", piece)
        patch.setattr(json_documents, "LARGE_EXPORT", large)
        assert read(path) == CHATS


def test_health_checks_before_the_first_request_refuse_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_UNKNOWN_RECORDS", 50)
    checks = [{"method": "GET", "path": "/health", "status": 200}] * 150 + [{"event": "start"}] * 9
    path = tiny.write_jsonl(tmp_path / "a.jsonl", checks + ROWS)
    found = read_source(str(path), ColumnSettings(), RequestStyle(), skips := Skips())
    assert len(list(found)) == 3
    assert skips.counts.total() == 159


def test_unknown_columns_are_refused_before_the_end_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_UNKNOWN_RECORDS", 50)
    records = [{"path": "/health"}] + [{"q": "Why?", "a": "So."}] * 50 + ROWS
    with pytest.raises(InputError, match=r"it has: q, a\. Name one with --prompt-column"):
        read(tiny.write_jsonl(tmp_path / "a.jsonl", records))


def test_a_header_that_stands_again_further_down_is_no_prompt(tmp_path):
    parts = [
        table(ROWS[0], PAIRS[0]),
        f'"Prompt","Response"\r\n{table(PAIRS[1])}',
        table(["response", "prompt"], PAIRS[2][::-1]),
    ]
    joined = b"".join(part.encode("utf-8-sig") for part in parts)
    assert read(saved(tmp_path / "a.csv", joined)) == CHATS


def test_another_column_that_stands_twice_is_named(tmp_path, capsys):
    path = saved(tmp_path / "a.csv", "note,prompt,note,,\na,Hi,b,,\n")
    assert read(path) == [tiny.chat("Hi")]
    assert capsys.readouterr().err.count("2 columns called") == 1


def test_a_table_of_one_column_need_not_quote_commas(tmp_path):
    path = saved(tmp_path / "a.csv", 'prompt\nHi, you\n"Yes, me"\n')
    assert read(path) == [tiny.chat("Hi, you"), tiny.chat("Yes, me")]


def test_a_misspelt_answer_column_is_refused(tmp_path, capsys):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}, {"prompt": "b", "reply": "c"}])
    with pytest.raises(InputError, match=r"a\.jsonl has no column repyl.*--answer-column reply\?"):
        read(path, answer_column="repyl")
    assert read(path, answer_column="Reply") == [tiny.chat("a"), tiny.chat("b", "c")]
    assert not capsys.readouterr().err
    # The option may be meant for another source.
    assert len(read(path, answer_column="gold")) == 2
    assert "has no column gold; it has: prompt, reply" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
def test_a_file_name_in_latin_1_is_read_and_shown(kind, tmp_path, cli):
    frame = pd.DataFrame(ROWS)
    path = tmp_path / os.fsdecode(b"caf\xe9." + kind.encode())
    content = io.BytesIO(TEXTS["a.jsonl"].encode() if kind == "jsonl" else b"")
    if kind != "jsonl":
        (frame.to_parquet if kind == "parquet" else frame.to_feather)(content)
    assert read(saved(path, content.getvalue())) == CHATS
    assert f"caf\\udce9.{kind}" in cli("inspect", path).out


def test_a_name_in_latin_1_may_be_a_source_and_not_a_run_folder(
    target_folder, prompts, tmp_path, cli
):
    name = tmp_path / os.fsdecode(b"caf\xe9")
    path = saved(name.with_suffix(".jsonl"), TEXTS["a.jsonl"])
    flags = "--target", target_folder, "--data", path, prompts, "--max-new-tokens", 2
    cli("prepare", *flags, "--out", tmp_path / "run")
    sources = {sample.source for sample in tiny.stored_samples(tmp_path / "run")}
    assert sources == {f"{tmp_path}/caf\\udce9.jsonl", str(prompts)}
    assert "Give --out another folder" in cli("prepare", *flags, "--out", name, status=2).err
