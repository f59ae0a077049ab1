import pytest
from transformers import LlamaConfig

from blockdraft.config import DeviceSettings
from blockdraft.run.memory import Estimate, draft_weights
from tests import tiny


def test_counts_of_weights_equal_those_of_the_real_modules(target_folder):
    estimate = Estimate.of_target(str(target_folder), "fp32", DeviceSettings(), 0)
    assert estimate.memory["target"] == sum(w.nbytes for w in tiny.model().parameters())
    draft = tiny.draft(tiny.target())
    assert sum(draft_weights(draft.config)) == sum(w.numel() for w in draft.parameters())


@pytest.mark.parametrize("command", ["run", "prepare"])
def test_a_target_that_cannot_fit_is_refused_from_its_config_alone(command, cli, prompts, tmp_path):
    LlamaConfig(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80).save_pretrained(
        tmp_path
    )
    tiny.tokenizer().save_pretrained(tmp_path)
    flags = "--target", tmp_path, "--data", prompts, "--out", tmp_path / "run", "--memory-gb", 80
    assert "launch more processes with --shard-target" in cli(command, *flags, status=2).err


@pytest.mark.parametrize(
    ("flags", "advice"),
    [(("--anchors", 10**5), "lower --micro-batch"), (("--keep-checkpoints", 10**12), "Make room")],
)
def test_training_that_cannot_fit_is_refused_with_advice(flags, advice, cli, prepared, tmp_path):
    shown = cli("train", "--data", prepared, "--out", tmp_path, *flags, status=2)
    assert advice in shown.err
    assert "Target:" not in shown.err
