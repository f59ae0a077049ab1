"""Drafts and exports of the release decode as they did, and export again."""

import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file

from blockdraft import Speculator
from tests.release import commands, stored


def answers(draft, target=None):
    return commands.answers(Speculator.from_pretrained(draft, target, precision="fp32"))


def expected_answers(root, name):
    return stored.read_json(root / "expected/greedy.json")[name]


def read_export(path):
    """Its keys and its tensors."""
    if path.is_dir():
        keys = set()
        for file in path.glob("*.json"):
            keys |= stored.key_paths(stored.read_json(file), f"{file.name}/")
        return keys, load_file(path / "model.safetensors")
    reader = GGUFReader(path)
    return set(reader.fields), {each.name: torch.tensor(each.data) for each in reader.tensors}


@pytest.mark.parametrize("name", commands.DRAFTS.values())
def test_a_draft_finds_its_target_and_gives_the_released_tokens_and_passes(name, released):
    expected = expected_answers(released, name)
    assert max(max(answer["produced"], default=0) for answer in expected) > 1
    assert answers(released / name) == expected


@pytest.mark.parametrize("name", commands.EXPORTS)
def test_an_export_gives_the_released_tokens_and_passes(name, released):
    assert answers(released / name, released / "target") == expected_answers(released, name)


@pytest.mark.parametrize("name", commands.EXPORTS)
def test_an_export_can_be_exported_again(name, cli, released, tmp_path):
    target = released / "target"
    out = tmp_path / "again"
    cli("export", "--draft", released / name, "--target", target, "--format", "vllm", "--out", out)
    assert answers(out, target) == expected_answers(released, name)


@pytest.mark.parametrize("name", commands.EXPORTS)
def test_an_export_replaces_the_released_one_with_its_keys_and_weights(name, cli, released, root):
    path = root / name
    weights = path / "model.safetensors" if path.is_dir() else path
    written = weights.stat().st_mtime_ns

    cli(*commands.export(root, name), "--out", path)

    assert weights.stat().st_mtime_ns > written
    keys, tensors = read_export(path)
    released_keys, released_tensors = read_export(released / name)
    assert released_keys <= keys
    torch.testing.assert_close(tensors, released_tensors)


@pytest.mark.parametrize("name", commands.DRAFTS.values())
def test_an_export_keeps_the_facts_of_a_released_card(name, cli, released, tmp_path):
    cli("export", "--draft", released / name, "--format", "vllm", "--out", tmp_path)
    facts = stored.leaves(stored.read_json(released / name / "card.json"))
    assert facts.items() <= stored.leaves(stored.read_json(tmp_path / "card.json")).items()


def test_a_draft_can_start_a_new_run(cli, released, tmp_path):
    start = "--init", released / "dflash/draft", "--data", released / "finished"
    cli("train", *commands.FP32, *commands.LIVE, *start, "--steps", 1, "--out", tmp_path)
    (lengths,) = stored.read_json(tmp_path / "run.json")["train"]["validation"].values()
    (expected,) = stored.read_json(released / "dflash/run.json")["train"]["validation"].values()
    assert lengths["before"] == pytest.approx(expected["after"])
