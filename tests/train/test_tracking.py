import json
import struct
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

pytestmark = pytest.mark.slow

SCALARS = {"loss", "gradient_norm", "learning_rate", "tokens_per_second", "memory_gb"}


def wandb_records(path):
    """After a header of 7 bytes, the file is a LevelDB log: records in pieces, in 32 KiB blocks."""
    content, place, record = path.read_bytes(), 7, b""
    while place < len(content):
        if (room := -place % 2**15) < 7:
            place += room
        _, size, kind = struct.unpack_from("<IHB", content, place)
        record += content[place + 7 : place + 7 + size]
        place += 7 + size
        if kind in (1, 4):  # a whole record, or a last piece
            yield Record.FromString(record)
            record = b""


def wandb_history(path):
    rows = []
    for record in wandb_records(path):
        if items := record.history.item:
            rows.append({i.key or "/".join(i.nested_key): json.loads(i.value_json) for i in items})
    return rows


def test_a_resumed_run_continues_one_offline_wandb_run_and_tensorboard(
    cli, prepared, tmp_path, monkeypatch
):
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = "train", "--data", prepared, "--out", tmp_path, "--track", "wandb", "tensorboard"
    for steps in (3, 5):
        cli(*flags, "--steps", steps)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]

    files = sorted(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(files) == 2
    assert files[0].name == files[1].name  # which holds the run's id
    rows = [row for path in files for row in wandb_history(path)]
    assert [row["_step"] for row in rows] == [1, 2, 3, 4, 5]
    for row, line in zip(rows, lines, strict=True):
        assert {key: row[key] for key in SCALARS} == {key: line[key] for key in SCALARS}
        assert row["acceptance_by_position/1"] == line["acceptance_by_position"][0]
    assert rows[-1]["validation_acceptance_length"] == lines[-1]["validation_acceptance_length"]

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in lines])


def test_no_tracker_is_even_imported_unless_asked_for(prepared, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "blockdraft", "train", "--steps", "1"]
    command += ["--data", str(prepared), "--out", str(tmp_path)]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "torch" in imports
    assert not {"wandb", "tensorboard", "deepspeed", "datasets"} & set(imports)
