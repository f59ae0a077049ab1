"""Starting from a draft, and mixing domains."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from blockdraft.formats.dflash import stored_config, stored_tensors, write
from blockdraft.formats.reading import load_draft
from blockdraft.inference.proposer import DraftProposer
from blockdraft.target.cache import KVCache, Span
from tests import tiny


def published(folder, architecture, **changes):
    """As others publish a draft: no origin and no shortlist."""
    changes |= {"architecture": architecture, "input_embedding_scale": 2.0}
    draft = tiny.draft(tiny.target(), **changes)
    write(folder, draft, stored_tensors(draft), stored_config(draft, None))
    (folder / "shortlist.json").unlink()
    return folder


def proposal(folder):
    proposer = DraftProposer(load_draft(str(folder)), tiny.target())
    cache = KVCache(1, 32)
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    features = torch.randn(1, 9, proposer.draft.fc.in_features, generator=generator)
    proposer.observe(features, Span.at(0, [0], 9, cpu), cache)
    span = Span.at(0, [9], 4, cpu)
    inputs = torch.tensor([7]), span.slots[:, 0], torch.tensor([3]), span, cache
    return proposer.states(*inputs), proposer.propose(*inputs)


def validation(run):
    return json.loads((run / "run.json").read_text())["train"]["validation"]


@pytest.fixture
def logs(tmp_path):
    def make(name, answer):
        records = [tiny.chat(f"{name} {n}", answer) for n in range(40)]
        return tiny.write_jsonl(tmp_path / f"{name}.jsonl", records)

    return make


@pytest.mark.parametrize("architecture", ["dflash", "dflash2"])
def test_a_published_draft_starts_as_dflash2_with_the_same_predictions(
    architecture, cli, prepared, tmp_path
):
    start, out = published(tmp_path / "start", architecture), tmp_path / "run"
    flags = "--architecture", "dflash2", "--steps", 1, "--learning-rate", 1e-12
    cli("train", "--data", prepared, "--init", start, "--out", out, *flags)
    (states, theirs), (our_states, ours) = proposal(start), proposal(out / "draft")
    torch.testing.assert_close(our_states, states, atol=1e-4, rtol=1e-4)
    selector = load_draft(str(out / "draft")).candidate_selector
    if architecture == "dflash":
        assert selector.successor_codebook.weight.abs().max() < 1e-6
    else:
        torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-3, rtol=1e-4)
    assert load_draft(str(out / "draft")).shortlist is None
    ((before, after),) = (each.values() for each in validation(out).values())
    assert before == after


def test_a_dflash_draft_starts_as_dspark_with_the_same_guesses(cli, prepared, tmp_path):
    start, out = published(tmp_path / "start", "dflash"), tmp_path / "run"
    flags = "--architecture", "dspark", "--draft-window", 16, "--steps", 1, "--learning-rate", 1e-12
    cli("train", "--data", prepared, "--init", start, "--out", out, *flags)
    (_, theirs), (_, ours) = proposal(start), proposal(out / "draft")
    assert torch.equal(ours.candidates, theirs.candidates[..., : ours.candidates.shape[-1]])
    config = load_draft(str(out / "draft")).config
    assert (config.architecture, config.sample_from_anchor, config.window) == ("dspark", False, 16)


@pytest.mark.parametrize("architecture", ["dflash", "dspark"])
def test_a_draft_with_its_own_tables_is_adapted_across_a_stop_and_keeps_them(
    architecture, cli, prepared, tmp_path
):
    own = {"own_embedding": True, "own_lm_head": True, "draft_vocab_size": 200}
    start, out = published(tmp_path / "start", architecture, **own), tmp_path / "run"
    flags = "train", "--data", prepared, "--init", start, "--out", out, "--learning-rate", 0.02
    cli(*flags, "--steps", 10, "--precision", "bf16")
    assert "Continuing from step 10" in cli(*flags, "--steps", 40).err
    theirs, ours = load_draft(str(start)), load_draft(str(out / "draft"))
    assert ours.config == theirs.config
    torch.testing.assert_close(ours.frozen_tensors(), theirs.frozen_tensors(), atol=0, rtol=0)
    ((before, after),) = (each.values() for each in validation(out).values())
    assert after > before + 0.1


def test_copies_of_the_targets_tables_are_left_behind(cli, prepared, tmp_path):
    """DeepSpec's drafts have them, in bf16."""
    target = tiny.target()
    draft = tiny.draft(target, architecture="dspark", own_embedding=True, own_lm_head=True)
    draft.embed_tokens.weight.copy_(target.embedding)
    draft.lm_head.weight.copy_(target.lm_head_weight)
    draft.bfloat16()
    start, out = tmp_path / "start", tmp_path / "run"
    write(start, draft, stored_tensors(draft), stored_config(draft, None))
    for steps in (1, 2):
        cli("train", "--data", prepared, "--init", start, "--out", out, "--steps", steps)
    assert not load_draft(str(out / "draft")).frozen_tensors()
    assert not [name for name in load_file(max(out.glob("checkpoints/*"))) if "frozen" in name]
    assert "cannot run" not in (out / "draft/README.md").read_text()


def test_a_window_of_0_opens_every_layer(cli, prepared, tmp_path):
    start = published(tmp_path / "start", "dflash", windows=(5, None))
    flags = "--init", start, "--draft-window", 0, "--steps", 1, "--out", tmp_path / "run"
    cli("train", "--data", prepared, *flags)
    assert load_draft(str(tmp_path / "run/draft")).config.windows == (None, None)


@pytest.mark.parametrize(
    ("changes", "flags", "said"),
    [
        ({"own_lm_head": True, "draft_vocab_size": 9}, ("--architecture", "dflash2"), "reduced"),
        ({}, ("--architecture", "dspark", "--sample-from-anchor", "true"), "--sample-from-anchor"),
    ],
)
def test_a_change_that_the_draft_cannot_take_is_refused(
    changes, flags, said, cli, prepared, tmp_path
):
    start = published(tmp_path / "start", "dflash", **changes)
    flags += "--data", prepared, "--init", start, "--out", tmp_path / "run"
    assert said in cli("train", *flags, status=2).err


def test_adapting_learns_a_new_domain_and_mixing_keeps_the_old_one(cli, logs, tmp_path):
    target = tiny.save_target(tmp_path / "target", eos_token_id=None)
    old, new, mixed = tmp_path / "old", logs("b", "zyxwvuts" * 3), tmp_path / "mixed"
    recipe = "--learning-rate", 0.005, "--global-batch", 4, "--steps", 60
    flags = "--answers", "keep", "--max-new-tokens", 4, *recipe
    first = "--target", target, "--data", logs("a", "abcdefgh" * 3), "--block-size", 3
    cli("run", *first, *flags, "--out", old)
    command = "run", "--init", old / "draft", "--data", new, old, "--mix", 2, 1, *flags
    shown = cli(*command, "--out", mixed)
    lengths = json.loads((mixed / "report.json").read_text())["validation"]
    assert lengths[str(old)]["before"] == validation(old)[str(tmp_path / "a.jsonl")]["after"]
    # A tiny weight shows what the old domain loses without the mix.
    alone = "train", "--init", old / "draft", "--data", mixed, old, "--mix", 1, 1e-6, *recipe
    cli(*alone, "--out", tmp_path / "alone")
    assert lengths[str(old)]["after"] > 1.2 * validation(tmp_path / "alone")[str(old)]["after"]
    assert lengths[str(new)]["after"] > 1.15 * lengths[str(new)]["before"]
    assert f"{new}: {lengths[str(new)]['before']:.2f} before" in shown.err


def test_a_mixed_run_continues_after_a_move_and_without_its_first_draft(
    cli, trained, prompts, logs, tmp_path
):
    start = shutil.copytree(trained / "draft", tmp_path / "start")
    flags = "--data", prompts, logs("b", "x"), "--mix", 3, 1, "--max-prompts", 16, "--init", start
    flags += "--max-new-tokens", 6, "--steps", 6, "--checkpoint-every", 3
    cli("run", *flags, "--out", tmp_path / "whole")
    run = shutil.copytree(tmp_path / "whole", tmp_path / "moved")
    manifests = (run / "data/manifest.json", run / "source-2/data/manifest.json")
    assert [json.loads(path.read_text())["counts"]["prompts"] for path in manifests] == [12, 4]
    last = max(run.glob("checkpoints/*"))
    expected = load_file(last)
    for gone in (start, tmp_path / "whole"):
        shutil.rmtree(gone)
    last.unlink()
    assert "Continuing from step 3" in cli("train", "--out", run).err
    torch.testing.assert_close(load_file(last), expected, atol=0, rtol=0)
    assert "mix was [3.0, 1.0]" in cli("train", "--out", run, "--mix", 1, 1, status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--draft-layers", 3), "--draft-layers is 3, but the draft of --init has 1"),
        (("--architecture", "dflash"), "has dflash2"),
        (("--mix", 1, 2), "--mix has 2 weights"),
        (("--mix", 0), "--mix must be above 0"),
        (("--init", "/no/draft"), "Give --init"),
    ],
)
def test_what_cannot_start_is_refused_before_any_answer(
    flags, message, cli, trained, prompts, tmp_path
):
    command = "run", "--init", trained / "draft", "--data", prompts, "--out", tmp_path
    assert message in cli(*command, *flags, status=2).err
    assert not (tmp_path / "data").exists()


def test_a_run_neither_overwrites_its_start_nor_takes_one_late(cli, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    assert "overwrite" in cli("train", "--out", run, "--init", run / "draft", status=2).err
    assert "init was None" in cli("train", "--out", run, "--init", trained / "draft", status=2).err


def test_one_config_with_a_mix_serves_prepare_and_train(cli, trained, logs, tmp_path):
    settings = {"init": trained / "draft", "data": [logs("a", "x"), logs("b", "y"), trained]}
    settings |= {"mix": [1, 2, 1], "max_prompts": 9, "max_new_tokens": 4, "steps": 2}
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps(settings | {"out": tmp_path / "run"}, default=str))
    cli("prepare", "--config", config)
    cli("train", "--config", config)
    assert len(validation(tmp_path / "run")) == 3
    flags = "--data", tmp_path / "a.jsonl", trained, "--mix", 1, 1
    assert "other settings" in cli("run", "--config", config, *flags, status=2).err
    cli("train", "--out", tmp_path / "run", "--steps", 3)


def test_a_bad_second_source_or_another_target_is_refused_first(cli, trained, prompts, tmp_path):
    bad, out = tiny.write_jsonl(tmp_path / "bad.jsonl", [{"size": 1}]), tmp_path / "run"
    command = "run", "--init", trained / "draft", "--out", out, "--data", prompts
    assert "no known prompt column" in cli(*command, bad, status=2).err
    other = tiny.save_target(tmp_path / "other", seed=1)
    assert "another target" in cli(*command, "--target", other, status=2).err
    assert not (out / "data").exists()


def test_a_repository_with_a_manifest_of_its_own_is_a_source(cli, target_folder, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/manifest.json").write_text('{"name": "app"}')
    (tmp_path / "app/main.js").write_text("let x = 1;\n")
    flags = "--target", target_folder, "--data", tmp_path / "app", "--max-new-tokens", 4
    assert "Prepared 1 answers" in cli("prepare", *flags, "--out", tmp_path / "run").err
