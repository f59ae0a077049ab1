"""Training in low precision, through the command line."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from blockdraft.formats.reading import load_draft
from blockdraft.quant.emulation import Emulation
from blockdraft.quant.kernels import Kernel
from blockdraft.train import precision as plan


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def train(cli, prepared, tmp_path):
    def run(name, *flags, status=0):
        flags = "--data", prepared, "--out", tmp_path / name, "--block-size", 4, *flags
        return cli("train", "--global-batch", 4, *flags, status=status).err

    return run


@pytest.mark.parametrize(
    ("precision", "architecture"),
    [("fp8", "dflash2"), ("mxfp8", "dflash2"), ("nvfp4", "dflash2"), ("fp8", "dspark")],
)
def test_an_emulated_run_learns_as_fp32_does_and_says_what_it_did(
    precision, architecture, train, tmp_path
):
    flags = "--steps", 30, "--learning-rate", 0.02, "--log-every", 10
    flags += "--architecture", architecture
    train("whole", *flags)
    said = train("low", *flags, "--precision", precision, "--emulate")
    assert "Emulated" in said
    assert f"down_proj: {precision}." in said
    assert "may diverge" not in said
    whole, low = metrics(tmp_path / "whole"), metrics(tmp_path / "low")
    assert low[-1]["loss"] != whole[-1]["loss"]
    assert low[-1]["loss"] == pytest.approx(whole[-1]["loss"], rel=0.05)
    assert [line["step"] for line in low if "health" in line] == [2, 27]
    assert len(low[0]["health"]) == 8 * 3 * 2
    saved = [load_file(next((tmp_path / run).glob("checkpoints/*"))) for run in ("whole", "low")]
    assert {k: t.dtype for k, t in saved[0].items()} == {k: t.dtype for k, t in saved[1].items()}


def test_stochastic_rounding_repeats_after_a_stop(train, tmp_path):
    flags = "--precision", "nvfp4", "--emulate", "--steps", 6, "--checkpoint-every", 3
    train("one", *flags)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    max(tmp_path.glob("two/checkpoints/*")).unlink()
    assert "Continuing from step 3" in train("two", *flags, "--activation-checkpointing")
    last = [load_file(max(tmp_path.glob(f"{run}/checkpoints/*"))) for run in ("one", "two")]
    torch.testing.assert_close(*last, atol=0, rtol=0)


def test_the_last_steps_can_run_unquantized(train, tmp_path):
    flags = "--steps", 8, "--checkpoint-every", 6
    train("one", *flags, "--precision", "nvfp4", "--emulate", "--unquantized-finish", 0.25)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    max(tmp_path.glob("two/checkpoints/*")).unlink()
    train("two", *flags)
    train("three", *flags)
    losses = [[line["loss"] for line in metrics(tmp_path / run)] for run in ("one", "two", "three")]
    assert losses[0] == losses[1]
    assert losses[0][5] != losses[2][5]


def test_named_layers_stay_unquantized(train):
    flags = "--precision", "nvfp4", "--emulate", "--steps", 1, "--draft-layers", 2
    said = train("run", *flags, "--unquantized-layers", "fc", "o_proj", "layers.1.mlp.down_proj")
    assert "fc, o_proj, layers.1.mlp.down_proj: unquantized" in said
    assert "up_proj, layers.0.mlp.down_proj: nvfp4" in said


def test_a_draft_from_the_mixed_recipe_loses_nothing_in_its_export(cli, train, tmp_path):
    flags = "--precision", "fp8-nvfp4", "--emulate", "--steps", 12, "--draft-layers", 2
    assert "up_proj: fp8 on NVFP4 weights" in train("run", *flags)
    cli("export", "--draft", tmp_path / "run/draft", "--format", "nvfp4", "--out", tmp_path / "out")
    before, after = (load_draft(str(tmp_path / name)).state_dict() for name in ("run/draft", "out"))
    packed = [n for n in load_file(tmp_path / "out/model.safetensors") if n.endswith("_packed")]
    assert len(packed) == 12
    for name in (each.removesuffix("_packed") for each in packed):
        assert torch.equal(before[name], after[name].float())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision nvfp4", "no nvfp4 kernels"),
        ("--precision fp8", "Add --emulate"),
        ("--emulate", "do nothing with --precision auto"),
        ("--precision fp8 --emulate --kernels torchao", "runs no kernels"),
        ("--precision fp8 --emulate --unquantized-layers proj", "matches no layer"),
        ("--precision fp8 --emulate --unquantized-layers fc layers", "names every layer"),
    ],
)
def test_what_cannot_run_is_refused_before_any_work(
    flags, message, cli, target_folder, prompts, tmp_path
):
    sources = "--target", target_folder, "--data", prompts, "--out", tmp_path
    assert message in cli("run", *sources, *flags.split(), status=2).err
    assert not (tmp_path / "data").exists()


def test_real_kernels_are_compared_with_the_emulation_before_training(train, monkeypatch, tmp_path):
    """torchao's FP8 path also runs on a CPU, once the check of the device is out of the way."""
    monkeypatch.setattr(plan, "capability_of", lambda device: 9.0)
    said = train("real", "--precision", "fp8", "--steps", 3)
    assert "On real kernels of torchao" in said
    assert "The real kernels agree with the emulation" in said
    train("emulated", "--precision", "fp8", "--steps", 3, "--emulate")
    real, emulated = (metrics(tmp_path / run)[-1]["loss"] for run in ("real", "emulated"))
    assert real == pytest.approx(emulated, rel=1e-3)

    monkeypatch.setattr(plan, "load_kernel", lambda *_: Kernel(Emulation("nvfp4"), 32))
    assert "differs from the emulation" in train("wrong", "--precision", "fp8", status=2)
    assert not (tmp_path / "wrong/checkpoints").exists()


def test_a_run_that_heads_for_divergence_is_warned_of_while_still_finite(train, tmp_path):
    said = train("run", "--precision", "nvfp4", "--emulate", "--learning-rate", 5, "--steps", 12)
    assert said.count("the loss has risen") == 1
    assert all(line["loss"] is not None for line in metrics(tmp_path / "run"))
