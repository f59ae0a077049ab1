"""`forecast`, which has no weights to load."""

import json
import random
import shutil

import pytest

from blockdraft.eval import traffic
from tests import tiny

TEXT = "the quick brown fox jumps over a lazy dog"


@pytest.fixture
def forecast(cli, target_folder, tmp_path):
    ignored = shutil.ignore_patterns("*.safetensors")
    target = shutil.copytree(target_folder, tmp_path / "target", ignore=ignored)

    def run(records, *flags):
        log = tiny.write_jsonl(tmp_path / "log.jsonl", records)
        shown = cli("forecast", "--target", target, "--data", log, *flags, "--json", tmp_path / "o")
        return json.loads((tmp_path / "o").read_text()), shown

    return run


def copying(count):
    return [tiny.chat(f"{n} {TEXT}", TEXT) | {"app": "edit"} for n in range(count)]


def inventing(count):
    letters = random.Random(0)
    texts = ["".join(letters.choices("BCDFGHJKLMNPQVWXZ0123456789", k=30)) for _ in range(count)]
    return [tiny.chat(f"hi {n}", text) | {"app": "chat"} for n, text in enumerate(texts)]


def test_its_figures_are_those_of_eval_and_of_prepare(
    cli, forecast, trained, target_folder, tmp_path
):
    records = copying(6) + inventing(9) + [tiny.chat("x" * 200, "long") | {"app": "chat"}]
    limits = "--max-length", 100
    results, shown = forecast(records, "--group-by", "app", "--block-size", 4, *limits)
    flags = "--prompts", tmp_path / "log.jsonl", "--group-by", "app", "--json", tmp_path / "e"
    cli("eval", "--draft", trained / "draft", "--estimate", *flags)
    for name, measured in json.loads((tmp_path / "e").read_text())["domains"].items():
        found = results["domains"][name]
        assert found["answer_tokens"] == measured["tokens"]
        assert found["lookup"]["acceptance_length"] == measured["lookup"]["acceptance_length"]

    flags = "--target", target_folder, "--data", tmp_path / "log.jsonl", "--answers", "keep"
    cli("prepare", *flags, *limits, "--out", tmp_path / "run")
    manifest = json.loads((tmp_path / "run/data/manifest.json").read_text())
    total = results["overall"]
    assert total["too_long"] == sum(manifest["skipped"].values()) == 1
    assert total["cut_short"] == manifest["counts"]["cut_short"] == 6
    samples = [s for side in (False, True) for s in tiny.stored_samples(tmp_path / "run", side)]
    assert total["prompt_tokens"] == sum(sample.start for sample in samples) + 219
    assert total["cost"]["training_tokens"] == sum(len(sample.answer) for sample in samples)
    assert shown.out.splitlines()[-1] == results["advice"][-1]


@pytest.mark.parametrize(
    ("records", "advice"),
    [
        (copying(20), "Turn on n-gram lookup, and train no draft yet"),
        (inventing(40), "A draft is worth a try"),
        (inventing(1) * 40, "Collect more"),
        ([{"prompt": "Hi"}], "No answers are logged"),
    ],
)
def test_the_advice_follows_the_traffic(records, advice, forecast):
    results, _ = forecast(records)
    assert advice in results["advice"][-1]


@pytest.mark.parametrize("failed", [0, 2000])
def test_a_sample_stands_for_a_log_whose_traffic_changed(failed, forecast, monkeypatch):
    records = copying(1000) + inventing(3000) + [{"messages": [], "status_code": 500}] * failed
    monkeypatch.setattr(traffic, "SAMPLED_RECORDS", 800)
    monkeypatch.setattr(traffic, "MOST_PROMPTS", 200)
    results, shown = forecast(records, "--group-by", "app")
    assert results["overall"]["sampled_prompts"] == 200
    assert "estimated from 200 prompts" in shown.out
    assert results["overall"]["prompts"] == pytest.approx(4000, rel=0.1 if failed else 0)
    assert results["domains"]["edit"]["answer_tokens"] == pytest.approx(1000 * 42, rel=0.2)


def test_a_tokenizer_alone_is_enough(forecast, tmp_path):
    (tmp_path / "target/config.json").unlink()
    results, _ = forecast(copying(3))
    assert results["domains"]["log"]["cost"] is None
    assert results["domains"]["log"]["lookup"]["acceptance_length"] > 4
