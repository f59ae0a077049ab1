"""Today's code writes every key that the release wrote, and draws the release's results."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from tests.conftest import in_process
from tests.release import commands, stored

DRAFT_FILES = ["draft/config.json", "draft/card.json", "draft/shortlist.json"]
RUN_FILES = ["run.json", "data/manifest.json", "metrics.jsonl", *DRAFT_FILES]
FILES = [
    *(f"finished/{name}" for name in RUN_FILES),
    *(f"adapted/{name}" for name in RUN_FILES),
    *(f"dflash/{name}" for name in DRAFT_FILES),
    "adapted/source-2/run.json",
    "adapted/source-2/data/manifest.json",
    "domains/run.json",
    "finished/report.json",
]
MEASURED = ["decoded.json", "estimated.json", "served.json", "check.json"]
COUNTS = ("prompts", "tokens", "target_passes", "acceptance_length", "acceptance_by_position")


def succeed(*arguments):
    assert in_process(*arguments) == 0


def with_released_shape(command, *arguments):
    """The default MLP is narrower than the release's, and shapes are compared."""
    shape = () if command == "prepare" else ("--draft-mlp-size", 24)
    succeed(command, *arguments, *shape)


@pytest.fixture(scope="module")
def today(released, tmp_path_factory):
    """The release's runs, made again from its inputs."""
    root = tmp_path_factory.mktemp("today")
    for name in ("target", "inputs"):
        shutil.copytree(released / name, root / name)
    commands.write_runs(with_released_shape, root)
    return root


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """The release's draft, measured again."""
    root = stored.unpack(tmp_path_factory.mktemp("measured"))
    for name in MEASURED:
        (root / name).unlink()
    commands.write_results(succeed, root)
    return root


def keys_of(value, root):
    """Some keys are paths. Which domains are weak is a figure, and no part of the format."""
    keys = {key.replace(str(root), "") for key in stored.key_paths(value)}
    return {key for key in keys if not key.startswith("weak_domains/")}


def keys_in(root, name):
    read = stored.read_lines if name.endswith(".jsonl") else stored.read_json
    return keys_of(read(root / name), root)


def checkpoint_keys(root, run):
    metadata = stored.read_metadata(stored.last_checkpoint(root / run))
    return keys_of(metadata | {"state": json.loads(metadata["state"])}, root)


def layout(path):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_a_run_has_the_released_keys(name, released, today):
    assert keys_in(released, name) <= keys_in(today, name)


@pytest.mark.parametrize("run", ["finished", "adapted"])
def test_a_checkpoint_has_the_released_metadata_and_tensors(run, released, today):
    assert checkpoint_keys(released, run) <= checkpoint_keys(today, run)
    expected = layout(stored.last_checkpoint(released / run))
    assert expected.items() <= layout(stored.last_checkpoint(today / run)).items()


@pytest.mark.parametrize("draft", commands.DRAFTS.values())
def test_a_draft_has_the_released_tensors(draft, released, today):
    name = f"{draft}/model.safetensors"
    assert layout(today / name) == layout(released / name)


def test_a_feature_cache_has_the_released_files_and_tensors(released, today):
    for path in (released / "cached/features").iterdir():
        assert layout(path).items() <= layout(today / "cached/features" / path.name).items()


@pytest.mark.parametrize("run", ["finished", "adapted", "adapted/source-2"])
def test_the_same_command_prepares_the_released_samples(run, released, today):
    assert stored.read_rows(today / run) == stored.read_rows(released / run)


@pytest.mark.parametrize("name", MEASURED)
def test_results_have_the_released_keys(name, released, measured):
    assert keys_in(released, name) <= keys_in(measured, name)
    assert stored.read_json(measured / name)["schema_version"] == 1


def test_results_have_every_documented_key(measured, today):
    documented = stored.read_json(stored.HERE / "interface.json")["result_keys"]
    paths = keys_in(today, "finished/report.json")
    for name in MEASURED:
        paths |= keys_in(measured, name)
    assert set(documented) <= {path.rpartition("/")[2] for path in paths}


@pytest.mark.parametrize("name", ["decoded.json", "estimated.json", "served.json"])
def test_eval_counts_what_the_release_counted(name, released, measured):
    found = stored.read_json(measured / name)["domains"]
    for domain, expected in stored.read_json(released / name)["domains"].items():
        for key in COUNTS:
            assert found[domain][key] == pytest.approx(expected[key]), key
        assert found[domain].get("answers") == expected.get("answers")


@pytest.mark.parametrize("name", commands.RESULTS)
def test_report_draws_released_results(name, cli, released, tmp_path):
    cli("report", released / name, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    for domain, figures in stored.read_json(released / name)["domains"].items():
        assert domain in page
        assert f"{figures['acceptance_length']:.2f}" in page


def test_report_compares_a_released_run_with_a_new_one(cli, released, today, tmp_path):
    runs = f"released-run={released / 'finished'}", f"new-run={today / 'finished'}"
    cli("report", *runs, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "released-run" in page
    assert "new-run" in page
