import json
import shlex
import shutil

import pytest
import yaml
from markdown_it import MarkdownIt

from blockdraft.config import DEFAULT_TARGET
from blockdraft.formats.card import Card, Source
from blockdraft.formats.engines import ENGINES
from tests import tiny


def commands(folder):
    blocks = (
        t.content
        for t in MarkdownIt().parse((folder / "README.md").read_text())
        if t.type == "code_block"
    )
    return [shlex.split(line) for block in blocks for line in block.splitlines()]


def test_a_run_leaves_a_card_with_its_figures_and_none_of_its_text(
    cli, target_folder, prompts, tmp_path
):
    flags = "--target", target_folder, "--data", prompts, "--max-new-tokens", 8, "--steps", 3
    cli("run", *flags, "--out", tmp_path)
    page = (tmp_path / "draft/README.md").read_text()
    report = json.loads((tmp_path / "report.json").read_text())
    (validation,) = report["validation"].values()
    decoded = report["domains"]["held_out"]["without_loops"]["acceptance_length"]
    assert f"Target: `{target_folder}`" in page
    assert "`counting.jsonl`: 22 answers" in page
    assert f"{validation['after']:.2f} in greedy validation" in page
    assert f"at temperature 0: {decoded:.2f}" in page
    assert not any(b"Count to" in path.read_bytes() for path in (tmp_path / "draft").iterdir())
    assert commands(tmp_path / "draft")[0][:3] == ["vllm", "serve", str(target_folder)]
    assert "selector_top_k" in page.partition("### llama.cpp")[2]


@pytest.mark.parametrize("format", ["sglang", "speculators", "nvfp4"])
def test_an_export_keeps_the_facts_and_its_commands_run(
    format, cli, trained, tmp_path, monkeypatch
):
    cli("export", "--draft", trained / "draft", "--format", format, "--out", tmp_path)
    assert Card.read(str(tmp_path)) == Card.read(str(trained / "draft")) != Card()
    monkeypatch.chdir(tmp_path)
    exports = [words[1:] for words in commands(tmp_path) if words[0] == "blockdraft"]
    assert len(exports) == (format not in ENGINES["sglang"].takes and format != "sglang")
    for words in exports:
        cli(*words)


def test_names_stay_text_in_the_page_and_in_its_commands(tmp_path):
    name = "a `b` <script> '$(c)' [d](e)"
    card = Card(name, "abc", "llama", data=[Source(name + "\n# f\x1b", 1, 2)])
    card.write(tmp_path, tiny.config(tiny.target()))
    _, front, page = (tmp_path / "README.md").read_text().split("---\n")
    assert yaml.safe_load(front)["base_model"] == name
    html = MarkdownIt().render(page)
    assert not any(part in html for part in ("<script", "<a ", "<h1>f", "\x1b"))
    assert commands(tmp_path)[0][2:5] == [name, "--revision", "abc"]


def test_a_page_that_the_user_wrote_stays(cli, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(run / "draft")
    (run / "draft").mkdir()
    (run / "draft/README.md").write_text("Mine")
    cli("train", "--out", run)
    assert (run / "draft/README.md").read_text() == "Mine"
    assert Card.read(str(run / "draft")).steps == 150


@pytest.mark.slow
def test_a_hub_target_is_named_with_its_commit():
    assert len(bytes.fromhex(Card.target_facts(DEFAULT_TARGET)["revision"])) == 20
