"""Only what a run wrote and can make again is replaced, and damage does not go unnoticed."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from blockdraft.run.folder import RunFolder
from blockdraft.train.trainer import Trainer
from tests import tiny
from tests.conftest import in_process


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def overwrite_bytes(path, filler, share=0.6, count=64):
    content = bytearray(path.read_bytes())
    start = int(share * len(content))
    content[start : start + count] = filler * count
    path.write_bytes(content)


@pytest.fixture(scope="module")
def run_flags(target_folder, prompts):
    flags = "--target", target_folder, "--data", prompts, "--max-new-tokens", 8
    return *flags, "--steps", 4, "--checkpoint-every", 2


@pytest.fixture(scope="module")
def finished(tmp_path_factory, run_flags):
    out = tmp_path_factory.mktemp("finished")
    assert in_process("run", *run_flags, "--out", out) == 0
    return out


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def repeat(cli, run_flags):
    return lambda out, status=0: cli("run", *run_flags, "--out", out, status=status)


@pytest.mark.parametrize("command", ["run", "train"])
@pytest.mark.parametrize("record", ["kept", "deleted"])
def test_a_draft_whose_checkpoints_are_gone_stays(command, record, cli, run_flags, run):
    shutil.rmtree(run / "checkpoints")
    if record == "deleted":
        (run / "run.json").unlink()
        (run / "metrics.jsonl").unlink()
    before = contents(run)
    flags = run_flags if command == "run" else ()
    assert "no checkpoint to continue from" in cli(command, *flags, "--out", run, status=2).err
    assert contents(run) == before


def test_a_run_that_died_between_its_first_draft_and_checkpoint_starts_again(
    repeat, finished, tmp_path, monkeypatch
):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_checkpoint", die)
        repeat(tmp_path, status=1)
    assert (tmp_path / "draft/model.safetensors").exists()
    repeat(tmp_path)
    weights = "draft/model.safetensors"
    assert (tmp_path / weights).read_bytes() == (finished / weights).read_bytes()


@pytest.mark.parametrize(
    "name",
    [
        "metrics.jsonl",
        "report.json",
        "run.json",
        "draft",
        "draft/config.json",
        "draft/model.safetensors",
        "draft/card.json",
        "draft/shortlist.json",
        "data/manifest.json",
        "checkpoints/step-000000002.safetensors",
    ],
)
def test_a_file_of_the_users_is_refused_by_name_before_any_work(name, repeat, tmp_path):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text('{"step": 1, "loss": 2, "mine": true}\n')
    before = contents(tmp_path)
    message = repeat(tmp_path, status=2).err.splitlines()[-1]
    assert str(tmp_path / name.partition("/")[0]) in message
    assert contents(tmp_path) == before


def test_an_adapting_run_that_died_before_run_json_had_checksums_starts_again(
    cli, finished, tmp_path, monkeypatch
):
    def die(*_):
        raise KeyboardInterrupt

    flags = "train", "--init", finished / "draft", "--data", finished, "--steps", 2
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", die)
        cli(*flags, "--out", tmp_path, status=1)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["written"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert "of 2" in cli(*flags, "--out", tmp_path).err


def test_a_checkpoint_that_the_user_kept_under_another_name_stays(cli, run):
    first = min(run.glob("checkpoints/*"))
    kept = [shutil.copy(first, first.with_stem(name)) for name in (f"{first.stem}-a", "step-best")]
    shown = cli("train", "--out", run, "--steps", 8, "--checkpoint-every", 1)
    assert "Continuing from step 4" in shown.err
    assert [path.exists() for path in (first, *kept)] == [False, True, True]


def test_a_draft_that_was_put_in_place_of_the_runs_own_stays(cli, run):
    path = run / "draft/model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path)
    before = contents(run)
    assert "changed or replaced" in cli("train", "--out", run, "--steps", 6, status=2).err
    assert contents(run) == before


@pytest.mark.parametrize("damage", ["missing", "cut", "no config"])
def test_a_draft_that_is_missing_or_cut_is_made_again(damage, repeat, run):
    weights = run / "draft/model.safetensors"
    whole = contents(run / "draft")
    if damage == "cut":
        weights.write_bytes(whole[weights][:-100])
    else:
        (weights if damage == "missing" else run / "draft/config.json").unlink()
    assert "made again" in repeat(run).err
    assert contents(run / "draft") == whole


@pytest.mark.parametrize(("filler", "share"), [(b"\xff", 0.6), (b"\x00", 0.6), (b"7", 0.001)])
def test_a_checkpoint_with_overwritten_bytes_is_passed_over(filler, share, cli, run):
    last = max(run.glob("checkpoints/*"))
    expected = {name: tensor.clone() for name, tensor in load_file(last).items()}
    overwrite_bytes(last, filler, share)
    shown = cli("train", "--out", run, "--steps", 4)
    assert f"{last} is damaged" in shown.err
    assert "Continuing from step 2" in shown.err
    torch.testing.assert_close(load_file(last), expected, atol=0, rtol=0)


def test_a_checkpoint_with_no_checksum_is_passed_over_if_it_is_not_finite(cli, run):
    last = max(run.glob("checkpoints/*"))
    with safe_open(last, "pt") as file:
        metadata = file.metadata()
    del metadata["checksum"]
    tensors = load_file(last)
    tensors["model/draft.fc.weight"] = tensors["model/draft.fc.weight"] * torch.nan
    save_file(tensors, last, metadata)
    assert "Continuing from step 2" in cli("train", "--out", run, "--steps", 4).err


@pytest.mark.parametrize("command", ["prepare", "train", "eval"])
@pytest.mark.parametrize("damage", ["missing", "changed", "changed, with no checksum"])
def test_a_shard_that_is_missing_or_changed_is_named(command, damage, cli, run_flags, run):
    (shard,) = run.glob("data/*.arrow")
    if damage == "missing":
        shard.unlink()
    else:
        overwrite_bytes(shard, b"\x00" if damage == "changed" else b"\xff", 0.4, 8)
    if "no checksum" in damage:
        manifest = json.loads((run / "data/manifest.json").read_text())
        del manifest["checksums"]
        (run / "data/manifest.json").write_text(json.dumps(manifest))
    flags = {"prepare": (*run_flags[:6], "--out"), "train": ("--out",), "eval": ("--run",)}
    assert shard.name in cli(command, *flags[command], run, status=2).err


def test_changed_features_are_named(cli, run):
    for path in run.glob("features/*"):
        overwrite_bytes(path, b"\x01")
    assert "is damaged. Delete it" in cli("train", "--out", run, "--steps", 5, status=2).err


@pytest.mark.parametrize("command", ["eval", "check"])
@pytest.mark.parametrize("victim", ["log", "link", "config", "other results"])
def test_results_replace_no_other_file(command, victim, cli, run, tmp_path):
    log = tiny.write_jsonl(tmp_path / "log.jsonl", [{"prompt": "Hi"}])
    (tmp_path / "link").symlink_to(log)
    other = {"schema_version": 1, "settings": {}, "checks" if command == "eval" else "domains": {}}
    (tmp_path / "other results").write_text(json.dumps(other))
    path = {"log": log, "config": run / "draft/config.json"}.get(victim, tmp_path / victim)
    before = contents(tmp_path)
    flags = "--draft", run / "draft", "--prompts", log, "--json", path
    assert "would be lost" in cli(command, *flags, status=2).err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("command", ["eval", "check"])
def test_results_replace_their_own_kind_and_what_a_kill_left(command, cli, run, tmp_path):
    path = tmp_path / "results.json"
    for seed in (1, 2):
        (tmp_path / ".results.json.0123abcd.partial").mkdir()
        cli(command, "--run", run, "--max-new-tokens", 4, "--seed", seed, "--json", path)
        assert json.loads(path.read_text())["settings"]["seed"] == seed
        assert not list(tmp_path.glob(".*"))


def test_the_page_and_the_results_cannot_share_a_file(cli, run, tmp_path):
    flags = "--json", tmp_path / "out", "--html", tmp_path / "out"
    assert "both name" in cli("eval", "--run", run, *flags, status=2).err


def test_a_run_removes_its_own_scratch_files_and_no_others(repeat, run):
    ours = run / "checkpoints/.step-000000006.safetensors.0123abcd.partial"
    ours.mkdir()
    (ours / ".tmpAb12Cd").touch()
    theirs = run / ".notes.txt.partial"
    theirs.touch()
    repeat(run)
    assert (ours.exists(), theirs.exists()) == (False, True)
