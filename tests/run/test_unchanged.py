"""A finished `prepare` reads its sources again only if that could change something."""

import os
from functools import partial

import pytest

from blockdraft.data.prepare import Preparation
from blockdraft.run import unchanged
from blockdraft.run.train import TrainStage
from tests import tiny


def asking(name, count):
    return [{"prompt": f"{name} {n}", "other": f"Or {n}", "app": "a"} for n in range(count)]


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    return tiny.write_jsonl(tmp_path / "logs/today.jsonl", asking("old", 6))


@pytest.fixture
def reads(cli, target_folder, log, tmp_path):
    """Runs a command, and returns whether it read the sources."""

    def run(*flags, status=0, command="prepare"):
        where = "--target", target_folder, "--data", log.parent, "--out", tmp_path / "run"
        flags += "--max-new-tokens", 2, "--features", "live"
        return "Reading " in cli(command, *where, *flags, status=status).err

    return run


def stop(*_, **__):
    raise KeyboardInterrupt


def answers(tmp_path):
    return sum(len(tiny.stored_samples(tmp_path / "run", side)) for side in (False, True))


def test_only_a_change_of_the_files_or_the_flags_is_read(reads, log, tmp_path):
    assert reads()
    assert not reads()

    before = log.stat()
    tiny.write_jsonl(log, asking("new", 6))  # edited, to the same size and time
    os.utime(log, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reads()

    log.rename(log.with_suffix(".jsonl.1"))
    tiny.write_jsonl(log, asking("next", 2))
    assert reads()
    assert reads("--prompt-column", "other")
    assert answers(tmp_path) == 6 + 6 + 2 + 6


def test_a_larger_budget_is_read_for_even_after_a_stop(reads, tmp_path, monkeypatch):
    assert reads("--max-prompts", 3)
    assert not reads("--max-prompts", 3)
    with monkeypatch.context() as patch:
        patch.setattr(Preparation, "run", stop)
        assert reads("--max-prompts", 5, status=1)
    assert reads("--max-prompts", 5)
    assert answers(tmp_path) == 5


def test_a_stopped_run_reads_again_only_for_missing_labels(reads, tmp_path, monkeypatch):
    monkeypatch.setattr(TrainStage, "run", stop)
    repeat = partial(reads, "--group-by", "app", "--max-prompts", 6, command="run", status=1)
    assert repeat()
    assert not repeat()
    labels = tmp_path / "run/data/labels.json"
    labels.unlink()
    assert repeat()
    assert labels.exists()


def test_source_code_and_hub_datasets_are_always_read(log):
    assert list(unchanged.checksums(str(log.parent))) == [str(log)]
    assert unchanged.checksums("owner/dataset") is None
    for name in ("main.go", "main.unlisted"):
        code = log.with_name(name)
        code.write_text("code")
        assert unchanged.checksums(str(log.parent)) is None
        code.unlink()
