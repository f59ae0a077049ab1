"""The scripts that the docs tell users to run."""

import json
import os
import runpy
import shutil
import site
import subprocess
import sys

import pytest

from blockdraft.inference.acceptance_model import AcceptanceModel

pytestmark = pytest.mark.slow


@pytest.fixture
def script(repository, capsys, monkeypatch):
    """Run a script as `python` would, but with torch already imported."""

    def run(name, *arguments):
        path = repository / name
        monkeypatch.setattr(sys, "argv", [str(word) for word in (path, *arguments)])
        monkeypatch.syspath_prepend(path.parent)
        capsys.readouterr()
        runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_example_answers_its_prompts(script, trained):
    assert script("inference/python_api.py", trained / "draft").count("target passes") == 2


def test_the_benchmark_of_peers_compares_like_answers(script, trained, target_folder, prompts):
    flags = "--draft", trained / "draft", "--prompts", prompts, "--max-new-tokens", 16, "--timed", 3
    flags += "--corpus", trained, "--assistant", target_folder
    results = json.loads(script("eval/against_peers.py", *flags))
    same = results["overall"]["same_as_plain"]
    assert {"generate", "prompt lookup", "assisted", "dflash", "lookup", "default"} < set(same)
    passes = results["overall"]["tokens_per_pass"]
    assert passes["plain"] == 1 < passes["chain"]
    assert passes["lookup"] < passes["lookup+corpus"]
    assert passes["draft+lookup"] < passes["default"]
    assert set(same.values()) == {3}


def test_the_benchmark_of_ngrams_finds_a_runs_own_answers_in_its_corpus(script, trained):
    output = script("eval/against_ngrams.py", "--run", trained, "--data", trained, "--nodes", 8)
    results = json.loads(output)["domains"][str(trained)]
    tables = results["ngram_tables"]
    trees = results["trees"]["8"]
    assert results["draft_chain"] > 1.5
    assert 1 <= tables["context"] < 1.5 < tables["training_answers"] <= 4  # the draft's block
    assert trees["lookup"] < min(trees["lookup+corpus"], trees["draft+lookup"])
    assert trees["draft+lookup"] < trees["draft+lookup+corpus"]


def test_the_benchmark_of_long_contexts_finds_a_windows_cache_bounded(script, trained):
    flags = "--draft", trained / "draft", "--data", trained, "--history", trained, "--limit", 4
    flags += "--windows", 0, 8, "--contexts", 80, 400, "--rounds", 2, "--max-new-tokens", 12
    windows = json.loads(script("eval/long_context.py", *flags))["windows"]
    assert windows["8"]["cache_mb"]["80"] == windows["8"]["cache_mb"]["400"]
    assert windows["0"]["cache_mb"]["400"] > 4 * windows["0"]["cache_mb"]["80"]
    assert windows["0"]["acceptance_length"]["80"] >= 1


def test_the_benchmark_of_architectures_trains_and_replays(script, prepared, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # so that the script's setting is undone
    monkeypatch.setattr(sys, "stderr", sys.__stderr__)  # its subprocesses need a real file
    flags = "--train-on", prepared, "--test-on", prepared, "--out", tmp_path, "--only", "dspark"
    flags += "--steps", 30, "--learning-rate", 0.005, "--block-size", 4
    results = json.loads(script("eval/architectures.py", *flags))["drafts"]["dspark"]
    assert results["steps"] == 30
    assert 1.1 < results[prepared.name]["chain"] < results[prepared.name]["tree_with_lookup"]


def test_the_fit_of_the_acceptance_model_gives_each_weight(script, trained):
    fitted = json.loads(script("eval/fit_acceptance.py", "--runs", trained))
    for name, weights in fitted.items():
        shipped = getattr(AcceptanceModel, name)()
        assert len(weights["slopes"]) == len(shipped.slopes)
        assert len(weights["offsets"]) == len(shipped.offsets)
    draft_slope = 2
    assert fitted["with_draft_and_corpus"]["slopes"][draft_slope] != 0
    assert fitted["with_corpus_alone"]["slopes"][draft_slope] == 0


def test_the_check_of_seeds_finds_no_difference(script, trained, prompts):
    flags = "--draft", trained / "draft", "--prompts", prompts, "--limit", 9, "--temperatures", 0.7
    results = json.loads(script("eval/same_seed.py", *flags))["temperatures"]["0.7"]
    assert [way["different"] for way in results.values()] == [0] * 6


def test_the_benchmark_of_rules_measures_each(script, trained, prompts):
    flags = "--draft", trained / "draft", "--prompts", prompts, "--limit", 4, "--temperature", 0.1
    assert min(json.loads(script("eval/sampling_rules.py", *flags)).values()) > 1


def test_the_gpu_benchmark_of_decoding_runs_on_a_tiny_target(script):
    results = json.loads(script("eval/decode_speed.py", "--tiny", "--length", 16, "--steps", 2))
    layer = 4 * 32 * 128 + 3 * 32 * 64 + 2 * 32 + 2 * 16  # attention, the MLP and norms
    cache = 16 * 4 * 2 * 128
    assert results["bytes_per_step"] == 4 * (4 * layer + 32 + 256 * 32 + cache)


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(form, repository, target_folder, prompts, tmp_path):
    def run(*command, **options):
        subprocess.run([str(word) for word in command], check=True, **{"cwd": tmp_path} | options)

    source, pip = tmp_path / "source", (sys.executable, "-m", "pip", "--quiet")
    shutil.copytree(repository / "blockdraft", source / "blockdraft")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(repository / name, source)
    if form == "wheel":
        run(*pip, "wheel", "--no-deps", source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            run(*git, *step, cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", "site", package)
    # -S keeps an editable install of the checkout out of reach.
    path = os.pathsep.join([str(tmp_path / "site"), *site.getsitepackages()])
    flags = "--target", target_folder, "--data", prompts, "--steps", 2, "--max-new-tokens", 4
    environment = os.environ | {"PYTHONPATH": path}
    run(sys.executable, "-S", "site/bin/blockdraft", "run", *flags, env=environment)
    assert "held_out" in json.loads((tmp_path / "runs/default/report.json").read_text())["domains"]


def test_the_gpu_benchmark_runs_on_a_tiny_target(script):
    results = json.loads(script("train/throughput.py", "--tiny", "--length", 256, "--steps", 3))
    assert results["distinct_lengths"] > 3
    assert 6 * 3 <= results["tokens"] <= 6 * 258  # three steps of two sequences
    assert results["speedup_over_eager"] > 0


def test_the_benchmark_of_precisions_speeds_runs_on_a_tiny_target(script):
    results = json.loads(script("train/precision_speed.py", "--tiny", "--length", 16, "--steps", 1))
    losses = [results[name]["loss"] for name in ("bf16", "fp8", "mxfp8", "nvfp4")]
    assert len(set(losses)) == 4  # each ran its own arithmetic
    assert losses == pytest.approx([losses[0]] * 4, rel=0.05)


def test_the_benchmark_of_precisions_trains_exports_and_draws(script, prepared, tmp_path):
    flags = "--data", prepared, "--held-out", prepared, "--steps", 2, "--only", "fp32", "nvfp4"
    outputs = tmp_path / "results.json", tmp_path / "curves.png"
    script("train/precision.py", *flags, "--json", outputs[0], "--figure", outputs[1])
    results = json.loads(outputs[0].read_text())["results"]
    assert results["nvfp4"]["quantized_share"] > 0.8
    assert results["fp32"]["nvfp4_export"]["packed"] < results["fp32"]["fp8_export"]["packed"]
    assert outputs[1].stat().st_size


def test_the_speedrun_tunes_the_baseline_and_draws_both_curves(cli, script, prepared, tmp_path):
    flags = "--data", prepared, "--report", prepared, "--minutes", 0.02, "--trial-minutes", 0.002
    flags += "--steps", 30, "--seeds", 0, "--json", tmp_path / "results.json"
    results = json.loads(script("train/speedrun.py", *flags, "--figure", tmp_path / "curve.png"))
    best = max(results["trials"], key=lambda trial: trial["validation"])
    assert {point["rate"] for point in results["baseline"]} == {best["rate"]}
    cli("train", "--data", prepared, "--steps", 30, "--out", tmp_path / "run")
    draft = str(tmp_path / "run/draft")
    replayed = json.loads(script("eval/domains.py", "--drafts", draft, "--data", prepared))
    expected = replayed["acceptance_length"][draft][str(prepared)]
    assert expected > 1.05
    assert results["ours"][-1][prepared.name] == pytest.approx(expected, abs=0.01)
    assert (tmp_path / "curve.png").stat().st_size


def test_the_profile_accounts_for_a_whole_step(script, prepared):
    results = json.loads(script("train/step_profile.py", "--data", prepared, "--steps", 1))
    assert min(results["phases"].values()) > 0
    assert results["operators"]["matmul"] > 0


def test_the_table_of_domains_finds_what_a_draft_learned(script, trained):
    row = json.loads(script("eval/domains.py", "--drafts", trained / "draft", "--data", trained))
    assert row["acceptance_length"][str(trained / "draft")][str(trained)] > 1.5


def test_the_benchmark_of_the_estimate_compares_like_answers(script, trained, prompts):
    flags = "--draft", trained / "draft", "--prompts", prompts, "--limit", 4, "--max-new-tokens", 16
    results = json.loads(script("eval/estimate.py", *flags))["counting"]
    assert results["estimated"] == pytest.approx(results["decoded"], rel=0.1)


def test_the_benchmark_of_a_run_reports_what_it_made(script, target_folder, prompts, tmp_path):
    flags = "--target", target_folder, "--data", prompts, "--steps", 2, "--max-new-tokens", 4
    results = json.loads(script("eval/default_run.py", "--out", tmp_path / "run", *flags))
    assert (results["answers"], results["steps"]) == (24, 2)


def test_the_reference_of_settings_is_that_of_the_code(script, repository):
    assert script("docs/settings.py") == (repository / "docs/settings.md").read_text()
