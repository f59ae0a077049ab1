"""Every family of targets, from its folder through a whole run to transformers' own text."""

import json
import runpy

import pytest
from transformers import AutoConfig

from blockdraft import Speculator
from blockdraft.formats.reading import read_config
from tests import tiny
from tests.families import FAMILIES, WINDOW, publish


@pytest.mark.parametrize("name", FAMILIES)
def test_a_trained_draft_gives_the_text_of_transformers_generate(name, cli, prompts, tmp_path):
    target, run = tmp_path / "target", tmp_path / "run"
    model = publish(FAMILIES[name], target)
    flags = "--data", prompts, "--max-new-tokens", 3 * WINDOW, "--max-prompts", 4
    cli("prepare", "--target", target, "--out", run, *flags)
    flags = "--steps", 20, "--block-size", 4, "--global-batch", 2, "--learning-rate", 0.01
    cli("train", "--out", run, *flags)
    config, _ = read_config(str(run / "draft"))
    assert 0 <= config.mask_token_id < config.vocab_size

    speculator = Speculator.from_pretrained(run / "draft")
    asked = [sample.prompt for sample in tiny.stored_samples(run)] + [tiny.ids(2).tolist()]
    expected = [tiny.reference_answer(model, prompt, 4 * WINDOW) for prompt in asked]
    assert max(map(len, expected)) > 2 * WINDOW
    for way in ({"chain": True}, {"tree_nodes": 4}):
        results = speculator.generate(asked, 4 * WINDOW, **way)
        assert [result.tokens for result in results] == expected
        produced = [count for result in results for count in result.produced]
        assert max(produced) > 1
    if "several ends" in name:
        assert len({tokens[-1] for tokens in expected if len(tokens) < 4 * WINDOW}) > 1


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}),
        ("mamba", {}),
        ("t5", {}),
        ("kimi_linear", {}),
        ("deepseek_v32", {}),
        ("gemma3n_text", {}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("distilbert", {}),
    ],
)
def test_another_target_is_refused_by_name_from_its_config(family, changes, cli, prompts, tmp_path):
    sizes = tiny.SIZES if changes else {}
    AutoConfig.for_model(family, **sizes | changes).save_pretrained(tmp_path / "target")
    tiny.tokenizer().save_pretrained(tmp_path / "target")
    flags = "--target", tmp_path / "target", "--data", prompts, "--out", tmp_path / "run"
    said = cli("run", *flags, status=2).err
    assert f"(model_type {family})" in said
    assert ("--features server" in said) == (family not in ("mamba", "t5", "distilbert"))


def test_a_target_that_needs_its_own_code_is_refused_by_name(cli, prompts, tmp_path):
    target = tiny.save_target(tmp_path / "target")
    stated = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    (target / "config.json").write_text(json.dumps(stated))
    flags = "--target", target, "--data", prompts, "--out", tmp_path / "run"
    said = cli("run", *flags, status=2).err
    assert "model_type homemade" in said
    assert "own code is never run" in said


def test_the_page_of_targets_is_current(repository):
    page = runpy.run_path(str(repository / "docs/targets.py"))["page"]()
    assert page == (repository / "docs/targets.md").read_text()
