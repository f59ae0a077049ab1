"""Prompts that a draft trained on, and which prompts an eval takes."""

import json
import shutil

import pytest

from blockdraft.config import ColumnSettings, Selection
from blockdraft.eval.prompts import Prompts
from blockdraft.formats.card import Card
from tests import tiny


@pytest.fixture
def evaluate(cli, tmp_path):
    def run(draft, prompts, *flags, name="out.json"):
        flags += "--max-new-tokens", 16, "--timed", 0, "--json", tmp_path / name
        shown = cli("eval", "--draft", draft, "--prompts", f"a={prompts}", *flags)
        return json.loads((tmp_path / name).read_text()), shown

    return run


def test_trained_prompts_are_counted_and_left_out_of_the_verdict(
    evaluate, trained, prompts, tmp_path
):
    later = [{"prompt": f"Name {n} rivers"} for n in range(6)]
    alone = tiny.write_jsonl(tmp_path / "later.jsonl", later)
    seen = [
        {"prompt": tiny.tokenizer().decode(s.prompt[6:-13])} for s in tiny.stored_samples(trained)
    ]
    mixed = tiny.write_jsonl(tmp_path / "mixed.jsonl", seen[:5] + later)

    clean, shown = evaluate(trained / "draft", alone)
    assert clean["domains"]["a"]["seen_prompts"] == 0
    assert "trained on" not in shown.err
    results, shown = evaluate(trained / "draft", mixed)
    domain = results["domains"]["a"]
    assert (domain["seen_prompts"], domain["unseen"]["prompts"]) == (5, 6)
    assert domain["unseen"]["acceptance_length"] == clean["domains"]["a"]["acceptance_length"]
    assert domain["acceptance_length"] > domain["unseen"]["acceptance_length"]
    assert results["verdict"]["draft"] == pytest.approx(clean["verdict"]["draft"])
    assert "trained on 5 of these prompts" in shown.err
    assert "not trained on" in shown.out


def test_an_export_knows_the_prompts_of_an_ancestor_that_is_gone(
    cli, evaluate, trained, prompts, tmp_path
):
    parent = shutil.copytree(trained / "draft", tmp_path / "first/draft")
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [{"prompt": f"Hi {n}"} for n in range(4)])
    run = tmp_path / "run"
    cli("prepare", "--init", parent, "--data", other, "--max-new-tokens", 4, "--out", run)
    cli("train", "--init", parent, "--steps", 1, "--out", run)
    shutil.rmtree(parent)
    cli("train", "--steps", 2, "--out", run)
    cli("export", "--draft", run / "draft", "--format", "vllm", "--out", tmp_path / "export")

    results, _ = evaluate(tmp_path / "export", prompts)
    assert results["domains"]["a"]["seen_prompts"] == len(tiny.stored_samples(trained))
    assert [each.name for each in Card.read(str(tmp_path / "export")).lineage] == ["first/draft"]
    assert "adapted from `first/draft` (150 steps)" in (tmp_path / "export/README.md").read_text()

    (tmp_path / "export/card.json").unlink()
    results, shown = evaluate(tmp_path / "export", prompts, "--limit", 2)
    assert results["domains"]["a"]["seen_prompts"] is None
    assert "no record of its training prompts" in shown.err


def test_a_sample_comes_from_all_over_the_file_and_follows_the_seed(tmp_path):
    log = tiny.write_jsonl(tmp_path / "log.jsonl", [{"prompt": str(n)} for n in range(5000)])

    def drawn(seed):
        prompts = Prompts.read(
            Selection(prompts=[str(log)], sample=100), ColumnSettings(), (), seed
        )
        assert prompts.traffic["log"] == 5000
        return [int(example.history[0]["content"]) for example in prompts.files["log"][:100]]

    assert {number // 500 for number in drawn(0)} == set(range(10))
    assert drawn(0) == drawn(0) != drawn(1)


def test_results_name_their_draft_and_report_warns_of_other_prompts(
    cli, evaluate, trained, prompts, tmp_path
):
    for name, seed in (("a", 0), ("same", 0), ("other", 1)):
        flags = "--sample", 3, "--seed", seed
        results, _ = evaluate(trained / "draft", prompts, *flags, name=f"{name}.json")
    assert results["settings"]["draft"] == str(trained / "draft")
    assert results["domains"]["a"]["prompts"] == 3
    for name, warns in (("same", False), ("other", True)):
        page = tmp_path / "page.html"
        shown = cli("report", tmp_path / "a.json", tmp_path / f"{name}.json", "--html", page)
        assert ("The prompts of a differ" in shown.err) == warns
        assert ("The prompts of a differ" in page.read_text()) == warns
        assert results["settings"]["draft_checksum"][:8] in page.read_text()
