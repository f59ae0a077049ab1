"""Run folders that the release wrote open, and continue to where the release took them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.release import commands, stored

ROUNDING = 0.05  # of the distance that the weights have left to go


def losses(path):
    return [line["loss"] for line in stored.read_lines(path)]


def distance(weights, others):
    differences = [(weights[name].float() - others[name].float()).flatten() for name in others]
    return torch.cat(differences).norm().item()


def assert_reaches_the_released_end(root, name, start):
    expected = root / "expected" / name
    end = load_file(expected / "weights.safetensors")
    assert distance(stored.read_weights(root / name), end) < ROUNDING * distance(start, end)
    found = losses(root / name / "metrics.jsonl")
    assert found == pytest.approx(losses(expected / "metrics.jsonl"), rel=2e-3)


def stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


@pytest.mark.parametrize("source", commands.SOURCES)
def test_unfinished_data_continues_to_what_the_release_made_in_one_go(source, cli, root):
    run = root / f"unfinished-{source}"
    whole = root / f"expected/whole-{source}"
    shards = {path: path.read_bytes() for path in run.glob("data/*.arrow")}
    assert len(stored.read_rows(run)) < len(stored.read_rows(whole))

    cli(*commands.prepare(root, source, 20), "--out", run)

    assert stored.read_rows(run) == stored.read_rows(whole)
    assert {path: path.read_bytes() for path in shards} == shards
    counts = stored.read_json(run / "data/manifest.json")["counts"]
    assert counts.items() >= stored.read_json(whole / "data/manifest.json")["counts"].items()


def test_a_feature_cache_is_found_and_not_written_again(cli, root):
    run = root / "cached"
    before = stamps(run / "features")
    cli(*commands.train(*commands.RELEASED_RECIPE), "--out", run)
    assert stamps(run / "features") == before
    expected = losses(root / "expected/cached.jsonl")
    assert losses(run / "metrics.jsonl") == pytest.approx(expected, rel=5e-3)


def test_training_takes_its_logits_from_a_feature_cache(cli, root):
    run = root / "cached"
    for path in list(run.glob("features/*.safetensors")):
        tensors = load_file(path)
        tensors["top_logits"] = tensors["top_logits"] * torch.nan
        save_file(tensors, root / "spoiled", stored.read_metadata(path))
        (root / "spoiled").replace(path)
    assert "not finite" in cli(*commands.train(), "--out", run, status=2).err


def test_a_checkpoint_continues_to_the_released_weights(cli, root):
    run = root / "stopped"
    start = stored.read_weights(run)
    shown = cli("train", *commands.FP32, *commands.LIVE, "--out", run)
    assert "Continuing from step" in shown.err
    assert_reaches_the_released_end(root, "stopped", start)


def test_a_checkpoint_continues_when_its_target_has_moved(cli, root):
    run = root / "stopped"
    start = stored.read_weights(run)
    target = (root / "target").rename(root / "elsewhere")
    cli(*commands.train(*commands.LIVE), "--target", target, "--out", run)
    assert_reaches_the_released_end(root, "stopped", start)


def test_an_adapted_run_continues_under_its_own_command(cli, root):
    run = root / "adapted"
    start = stored.read_weights(run)
    rows = stored.read_rows(run / "source-2")
    shown = cli(*commands.adapt(root), "--out", run)
    assert "Continuing from step" in shown.err
    assert_reaches_the_released_end(root, "adapted", start)
    assert stored.read_rows(run / "source-2") == rows

    expected = stored.read_json(root / "expected/adapted/run.json")["train"]["validation"]
    found = stored.read_json(run / "report.json")["validation"]
    assert list(found) == list(expected)
    for name, lengths in expected.items():
        assert found[name]["before"] == lengths["before"]


def test_an_adapted_run_continues_under_train_without_its_first_draft(cli, root):
    run = root / "adapted"
    start = stored.read_weights(run)
    shutil.rmtree(root / "finished/draft")
    cli("train", *commands.FP32, *commands.LIVE, "--out", run)
    assert_reaches_the_released_end(root, "adapted", start)


def test_train_picks_up_the_domains_and_the_block_size_of_prepare(cli, root):
    run = root / "domains"
    cli(*commands.train(*commands.RELEASED_RECIPE), "--out", run)
    recorded = stored.read_json(run / "run.json")["train"]
    assert list(recorded["validation"]) == [str(run), str(run / "source-2"), str(root / "finished")]
    assert recorded["block_size"] == 3
    expected = losses(root / "expected/domains.jsonl")
    assert losses(run / "metrics.jsonl") == pytest.approx(expected, rel=5e-3)


def test_repeating_a_finished_run_changes_nothing(cli, root):
    run = root / "finished"
    before = {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}

    assert "held_out" in cli(*commands.run(root), "--out", run).out

    after = {path for path in run.rglob("[!.]*") if path.is_file()}
    assert after == {*before, run / "report.html"}  # the archive holds no pages
    for path, content in before.items():
        if path.suffix == ".json":  # which may gain keys
            found = stored.leaves(stored.read_json(path))
            assert stored.leaves(json.loads(content)).items() <= found.items(), path
        else:
            assert path.read_bytes() == content, path


def grow(path, count):
    with path.open("a") as file:
        file.writelines(json.dumps({"prompt": f"New {n}"}) + "\n" for n in range(count))


def test_a_finished_run_grows_with_its_log(cli, root):
    run = root / "finished"
    rows = stored.read_rows(run)
    grow(root / commands.SOURCES["prompts"], 20)

    shown = cli(*commands.run(root), "--out", run)

    assert "Round 2: 20 prompts" in shown.err
    grown = stored.read_rows(run)
    assert grown[: len(rows)] == rows
    assert len({tuple(row["input_ids"]) for row in grown}) == len(grown) == len(rows) + 20
    assert stored.read_json(run / "run.json")["train"]["steps"] == 120
    report = stored.read_json(run / "report.json")
    assert report["domains"]["held_out"]["prompts"] == sum(row["held_out"] for row in grown)
    assert report["domains"]["held_out"]["seen_prompts"] == 0


def test_an_adapted_run_grows_in_one_of_its_domains(cli, root):
    run = root / "adapted"
    rows = stored.read_rows(run)
    grow(root / "inputs/counting.jsonl", 20)
    cli(*commands.adapt(root), "--out", run)
    assert stored.read_rows(run) == rows
    assert stored.read_json(run / "source-2/data/manifest.json")["rounds"][-1]["number"] == 2
    assert stored.read_json(run / "draft/card.json")["steps"] <= 2 * commands.STEPS
    assert stored.read_json(run / "run.json")["train"]["round"] == 2


def test_prompts_that_the_release_passed_over_are_not_new(cli, root):
    run = root / "expected/whole-prompts"  # 20 of the file's 24 prompts
    grow(root / commands.SOURCES["prompts"], 10)
    cli(*commands.prepare(root, "prompts", 20), "--out", run)
    assert stored.read_json(run / "data/manifest.json")["counts"]["prompts"] == 30


def test_eval_finds_the_prompts_that_a_released_draft_trained_on(cli, root):
    flags = "--prompts", root / commands.SOURCES["prompts"], *commands.SHORT, "--timed", 0
    trained = sum(not row["held_out"] for row in stored.read_rows(root / "finished"))
    for run, expected in (("finished", trained), ("dflash", None)):  # which names no data
        cli("eval", "--draft", root / run / "draft", *flags, "--json", root / "seen.json")
        domain = stored.read_json(root / "seen.json")["domains"]["counting"]
        assert domain["seen_prompts"] == expected
