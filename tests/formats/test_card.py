import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from gguf import GGUFReader
from markdown_it import MarkdownIt

from blockdraft.cli import parse
from blockdraft.config import DEFAULT_TARGET, GenerateSettings
from blockdraft.errors import InputError
from blockdraft.formats.card import Card, Source, is_card
from blockdraft.formats.card_page import write_card
from blockdraft.formats.dflash import Origin, is_shortlist, save_draft
from blockdraft.formats.engines import ENGINES
from blockdraft.formats.reading import read_config
from blockdraft.formats.verdict import Verdict
from blockdraft.target.identity import Identity
from tests import tiny


def commands(folder):
    blocks = (
        t.content
        for t in MarkdownIt().parse((folder / "README.md").read_text())
        if t.type == "code_block"
    )
    return [shlex.split(line) for block in blocks for line in block.splitlines()]


def test_a_run_leaves_a_card_with_its_figures_and_none_of_its_text(
    cli, target_folder, prompts, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    tmp_path /= "-my $(run)'s"
    flags = "--target", target_folder, "--data", prompts, "--max-new-tokens", 8, "--steps", 3
    advice = cli("run", *flags, f"--out={tmp_path.name}").err.partition("Try it: ")[2]
    command, *arguments = shlex.split(advice)[1:]
    assert Path(parse(command, arguments)[GenerateSettings].draft).resolve() == tmp_path / "draft"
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
    write_card(tmp_path, card, tiny.config(tiny.target()))
    _, front, page = (tmp_path / "README.md").read_text().split("---\n")
    assert yaml.safe_load(front)["base_model"] == name
    html = MarkdownIt().render(page)
    assert not any(part in html for part in ("<script", "<a ", "<h1>f", "\x1b"))
    assert commands(tmp_path)[0][2:5] == [name, "--revision", "abc"]


def test_no_text_of_a_strangers_card_is_markup_even_to_a_viewer_without_front_matter(draft):
    text = "<img src=x> [a](b) <https://c>\n\n    rm -r ~\r```\n# d"
    texts = dict.fromkeys(("target", "revision", "family", "digest"), text)
    named = {"data": [{"name": text, "answers": 1, "tokens": 2}], "lineage": [{"name": text}]}
    (draft / "card.json").write_text(json.dumps(STORED_CARD | texts | named | {"round": 1}))
    write_card(draft, Card.read(str(draft)), tiny.config(tiny.target()))
    html = MarkdownIt().render((draft / "README.md").read_text())
    assert not any(part in html for part in ("<img", "<a ", "<h1>d"))
    assert [words[0] for words in commands(draft)] == ["vllm", "python"]


def test_a_target_that_starts_with_a_dash_does_not_become_a_flag(cli, draft, tmp_path_factory):
    (draft / "card.json").write_text(json.dumps(STORED_CARD | {"target": "--trust-remote-code"}))
    out = tmp_path_factory.mktemp("export")
    cli("export", "--draft", draft, "--format", "fp8", "--out", out)
    assert commands(out)[0][:3] == ["vllm", "serve", "./--trust-remote-code"]
    assert not any("--trust-remote-code" in words for words in commands(out))


def test_a_page_that_the_user_wrote_stays(cli, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(run / "draft")
    (run / "draft").mkdir()
    (run / "draft/README.md").write_text("Mine")
    cli("train", "--out", run)
    assert (run / "draft/README.md").read_text() == "Mine"
    assert Card.read(str(run / "draft")).steps == 150


STORED_CARD = {
    "format_version": 1,
    "target": "a/b",
    "revision": "abc",
    "family": "llama",
    "digest": "def",
    "steps": 3,
    "data": [{"name": "logs", "answers": 1, "tokens": 2, "validation": 1.5}],
    "decoded": {"prompts": 4, "acceptance_length": 2.5, "temperature": 0.0},
}
STORED_ORIGIN = {
    "target": {"name": "a/b", "digest": "def", "embedding_sample": [0.5]},
    "chat_template": "none",
    "template_kwargs": {"thinking": False},
}
ORIGIN = Origin(Identity("a/b", "def", [0.5]), "none", {"thinking": False})


@pytest.fixture
def draft(tmp_path):
    save_draft(tiny.draft(tiny.target()), ORIGIN, tmp_path)
    (tmp_path / "card.json").write_text(json.dumps(STORED_CARD))
    return tmp_path


def test_the_stored_keys_are_those_of_version_1(draft):
    card = Card(
        "a/b", "abc", "llama", "def", 3, [Source("logs", 1, 2, 1.5)], STORED_CARD["decoded"]
    )
    assert Card.read(str(draft)) == card
    assert card.to_json() == STORED_CARD
    assert Origin.from_json(STORED_ORIGIN) == ORIGIN
    assert ORIGIN.to_json() == STORED_ORIGIN


def test_our_card_and_shortlist_are_told_from_other_files(draft):
    names = ["card.json", "shortlist.json", "config.json", "model.safetensors", "absent", "."]
    assert [name for name in names if is_card(draft / name)] == ["card.json"]
    assert [name for name in names if is_shortlist(draft / name)] == ["shortlist.json"]


@pytest.mark.parametrize(
    ("damage", "key"),
    [
        ({"target": 5}, "target"),
        ({"steps": "many"}, "steps"),
        ({"revision": "--trust-remote-code"}, "revision"),
        ({"decoded": STORED_CARD["decoded"] | {"temperature": 10**400}}, "temperature"),
        ({"data": None}, "data"),
        ({"data": [5]}, "name"),
        ({"data": [{"name": "logs", "answers": "1", "tokens": 2}]}, "answers"),
        ({"decoded": {"prompts": 4}}, "acceptance_length"),
        ({"seen": "not base64"}, "seen"),
        ({"verdict": {"engine": "draft"}}, "prompts"),
    ],
)
def test_a_damaged_card_is_named_with_its_key(damage, key, draft):
    (draft / "card.json").write_text(json.dumps(STORED_CARD | damage))
    with pytest.raises(InputError, match=f"card.json is damaged at '{key}'"):
        Card.read(str(draft))


@pytest.mark.parametrize(
    ("damage", "key"),
    [
        ({"target": "a/b"}, "target"),
        ({"target": {"digest": "def"}}, "name"),
        ({"target": {"name": "a/b", "embedding_sample": ["x"]}}, "embedding_sample"),
        ({"template_kwargs": []}, "template_kwargs"),
    ],
)
def test_a_damaged_origin_is_named_with_its_key(damage, key, draft):
    stored = json.loads((draft / "config.json").read_text())
    stored["blockdraft"] |= damage
    (draft / "config.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=f"config.json is damaged at '{key}'"):
        read_config(str(draft))


@pytest.mark.slow
def test_a_hub_target_is_named_with_its_commit():
    assert len(bytes.fromhex(Card.target_facts(DEFAULT_TARGET)["revision"])) == 20


def test_an_operator_finds_the_verdict_and_the_limits_beside_a_gguf_and_inside_it(
    cli, trained, tmp_path
):
    draft = shutil.copytree(trained / "draft", tmp_path / "draft")
    config = json.loads((draft / "config.json").read_text())
    config["dflash_config"]["selector_top_k"] = 4  # so that GGUF takes it
    (draft / "config.json").write_text(json.dumps(config))
    verdict = Verdict("lookup", "draft", 50, guesses=2, draft=1.6, lookup=2.7, break_even=1.2)
    card = replace(Card.read(str(draft)), verdict=verdict)
    (draft / "card.json").write_text(json.dumps(card.to_json()))

    cli("export", "--draft", draft, "--format", "gguf", "--out", tmp_path / "my.gguf")

    page = (tmp_path / "my.gguf.md").read_text()
    assert GGUFReader(tmp_path / "my.gguf").fields["general.description"].contents() == page
    assert Card.read(str(tmp_path / "my.gguf")) == card
    longest = max(len(sample.ids) for sample in tiny.stored_samples(trained))
    facts = ("use n-gram lookup, not the draft", "pay: 2 of 3", f"to {longest} tokens", "scratch")
    assert all(fact in page for fact in (*facts, "Least version: 0.35.0", "-md ./my.gguf"))


def test_a_strangers_verdict_puts_no_text_into_the_page(draft):
    verdict = Verdict("<b>", "<b>", 1, warnings=["<b>"]).to_json()
    (draft / "card.json").write_text(json.dumps(STORED_CARD | {"verdict": verdict}))
    write_card(draft, Card.read(str(draft)), tiny.config(tiny.target()))
    assert "<b>" not in (draft / "README.md").read_text()
