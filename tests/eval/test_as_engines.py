"""The options that make `eval` decode as an engine does."""

import json

import pytest
import torch
from dflash import model as reference
from transformers import AutoModelForCausalLM

from blockdraft import Speculator
from blockdraft.data.shards import Sample
from blockdraft.eval.estimate import Replayer
from blockdraft.formats.dflash import Origin, save_draft
from blockdraft.target.loading import load_target
from tests import tiny


@pytest.fixture
def evaluate(cli, trained, prompts, tmp_path):
    def run(*flags):
        fixed = "--draft", trained / "draft", "--prompts", prompts, "--limit", 3
        run.shown = cli("eval", *fixed, "--max-new-tokens", 12, *flags, "--json", tmp_path / "a")
        results = json.loads((tmp_path / "a").read_text())
        return results["settings"], results["domains"]["counting"]

    return run


def test_a_draft_that_the_engine_cannot_run_is_measured_with_a_warning(
    cli, target_folder, prompts, tmp_path
):
    target = load_target(str(target_folder))
    draft = tiny.draft(target, architecture="dspark", own_lm_head=True, draft_vocab_size=99)
    save_draft(draft, Origin(target.identity), tmp_path)
    flags = "eval", "--draft", tmp_path, "--prompts", prompts, "--limit", 1, "--max-new-tokens", 4
    flags += "--draft-tokens", 1, "--timed", 0, "--engine"
    assert "sglang cannot run this draft" in cli(*flags, "sglang").err
    assert "cannot run" not in cli(*flags, "vllm").err


def test_fewer_draft_tokens_shorten_the_block_as_in_the_reference(
    evaluate, trained, target_folder, monkeypatch
):
    monkeypatch.setattr(reference, "_cuda_time", lambda: 0.0)
    _, ours = evaluate("--draft-tokens", 2, "--timed", 0)
    draft = reference.DFlash2DraftModel.from_pretrained(trained / "draft")
    model, produced = AutoModelForCausalLM.from_pretrained(target_folder), []
    encode = Speculator.from_pretrained(None, target_folder)._models.encode
    for n in range(3):
        ids, stops = torch.tensor([encode(f"Count to {n}" + "!" * n)]), [model.config.eos_token_id]
        found = reference.dflash_generate(
            draft, model, ids, 12, stops, block_size=3, return_stats=True
        )
        produced += found.acceptance_lengths
    assert max(produced) == 3
    assert ours["acceptance_length"] == sum(produced) / len(produced)
    assert len(ours["acceptance_by_position"]) == 2


def test_more_draft_tokens_than_the_block_has_are_refused(cli, trained):
    assert "at most 3" in cli("eval", "--run", trained, "--draft-tokens", 4, status=2).err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("vllm",), (0, "tokenwise")),
        (("llama.cpp", "--draft-temperature", 0.5, "--verify", "rejection"), (0.5, "rejection")),
        (("sglang",), (None, "tokenwise")),
    ],
)
def test_a_preset_fills_in_what_the_user_left_open(flags, expected, evaluate):
    settings, found = evaluate("--temperature", 0.3, "--engine", *flags)
    assert (settings["draft_temperature"], settings["verify"]) == expected
    assert found["acceptance_length"] > 1
    assert "tuned" not in found


def test_a_batch_is_timed_beside_a_plain_batch(evaluate):
    _, found = evaluate("--batch-size", 2, "--timed", 0)
    batched = found["batched"]
    assert batched["speedup"] == batched["tokens_per_second"] / batched["plain_tokens_per_second"]
    assert "2 at once" in evaluate.shown.out


def test_greedy_guesses_over_a_sampled_answer_replay_as_they_were_decoded(trained):
    speculator = Speculator.from_pretrained(trained / "draft")
    models, options = (
        speculator._models,
        {"verify": "tokenwise", "draft_temperature": 0, "chain": True},
    )
    prompts, counts = [models.encode(f"Count to {n}" + "!" * n) for n in range(6)], set()
    for prompt, result in zip(
        prompts, speculator.generate(prompts, 16, 0.3, seed=1, **options), strict=True
    ):
        sample = Sample(torch.tensor(prompt + result.tokens), len(prompt))
        # The loop shortens an answer's last blocks, and the replay does not.
        assert (
            Replayer(models.draft, models.target).teacher_forced(sample).answer.produced[:3]
            == result.produced[:3]
        )
        counts |= set(result.produced[:3])
    assert {1, 4} <= counts
