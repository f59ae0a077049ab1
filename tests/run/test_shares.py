"""Sources of very different sizes in one run."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.data.domains import Domain
from blockdraft.data.shares import MOST_REPEATS, Shares, fair_shares
from tests import tiny


@given(st.lists(st.integers(1, 10_000), min_size=1, max_size=8))
def test_shares_are_equal_but_for_sources_that_would_repeat_too_often(sizes):
    shares = fair_shares(sizes)
    assert sum(shares) == pytest.approx(1)
    for size, share in zip(sizes, shares, strict=True):
        assert share == pytest.approx(min(max(shares), MOST_REPEATS * size / sum(sizes)))


@pytest.fixture
def sources(tmp_path):
    request = {"temperature": 0.7, "max_tokens": 500, "stop": ["private"]}
    requests = [{"request": tiny.chat(f"log {n}") | request} for n in range(30)]
    large = [{"prompt": f"code {n}"} for n in range(600)]
    return tiny.write_jsonl(tmp_path / "logs.jsonl", requests), tiny.write_jsonl(
        tmp_path / "large.jsonl", large
    )


def test_a_small_log_is_not_crowded_out_and_gets_its_own_results(
    cli, target_folder, sources, tmp_path
):
    logs, large = sources
    flags = "--target", target_folder, "--max-new-tokens", 4, "--max-prompts", 40, "--steps", 2
    shown = cli("run", "--data", logs, large, *flags, "--out", tmp_path / "run")
    assert f"Shares of training: {logs} 50% (19 answers), {large} 50% (19 answers)" in shown.err
    domains = json.loads((tmp_path / "run/report.json").read_text())["domains"]
    counts = {name: domain["prompts"] for name, domain in domains.items()}
    assert counts == {"held_out": 2, str(logs): 1, str(large): 1}

    (warning,) = (line for line in shown.err.splitlines() if "are ignored" in line)
    assert "temperature in 30 of 630 records (most often 0.7; --temperature is 0)" in warning
    assert "most often 500; --max-new-tokens is 4" in warning
    assert "stop in 30" in warning
    assert "private" not in shown.err
    assert "the draft is untrained after only 2 steps" in shown.err
    assert "The draft is untrained" in shown.out
    assert "The draft is untrained" in (tmp_path / "run/draft/README.md").read_text()


def test_a_source_that_runs_out_leaves_its_prompts_to_the_others_and_keeps_its_draws(
    cli, target_folder, sources, tmp_path
):
    flags = "--target", target_folder, "--max-new-tokens", 2, "--max-prompts", 150
    cli("prepare", "--data", *sources, *flags, "--features", "live", "--out", tmp_path / "run")
    domain = Domain.open(tmp_path / "run")
    assert domain.manifest.counts["prompts"] == 150
    for is_fair, expected in ((True, 0.5), (False, 0.2)):
        mixture = Shares([domain], is_fair=is_fair).mixture()
        drawn = [mixture.at(0, place).source for place in range(400)]
        assert drawn.count(str(sources[0])) / 400 == pytest.approx(expected, abs=0.03)


def test_a_field_that_no_record_has_is_refused_unless_a_shared_config_names_it(
    cli, target_folder, prompts, tmp_path
):
    flags = "--target", target_folder, "--data", prompts, "--out", tmp_path / "run", "--steps", 1
    assert "No record has the field" in cli("run", *flags, "--group-by", "app", status=2).err
    assert not (tmp_path / "run/data").exists()
    (tmp_path / "shared.yaml").write_text("group_by: app\nmax_new_tokens: 2")
    assert "no record has the field" in cli("run", *flags, "--config", tmp_path / "shared.yaml").err
    assert list(json.loads((tmp_path / "run/report.json").read_text())["domains"]) == ["held_out"]
