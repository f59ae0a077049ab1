import json
import time
from types import SimpleNamespace

import pytest
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
)

from blockdraft import Speculator
from blockdraft.config import DEFAULT_TARGET
from blockdraft.train.trainer import Trainer
from tests import tiny


def stored(run):
    return {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}


@pytest.fixture
def clock(monkeypatch):
    """Time stands still, but for one second in each training step."""
    clock = SimpleNamespace(seconds=0.0)
    step = Trainer.step

    def slow_step(self, data):
        clock.seconds += 1
        return step(self, data)

    monkeypatch.setattr(Trainer, "step", slow_step)
    monkeypatch.setattr(time, "monotonic", lambda: clock.seconds)
    return clock


def test_a_budget_becomes_counts_once_and_a_larger_one_continues(
    cli, clock, target_folder, prompts, tmp_path
):
    def run(minutes):
        flags = "--target", target_folder, "--data", prompts, "--max-new-tokens", 8
        shown = cli("run", *flags, "--out", tmp_path, "--minutes", minutes)
        assert "held_out" in shown.out
        return json.loads((tmp_path / "run.json").read_text())["train"]["steps"]

    assert run(0.5) == 27  # 7% of the budget is kept for eval and for what cannot be timed
    files = stored(tmp_path)
    names = {path.name for path in files}
    assert {"report.json", "report.html", "model.safetensors", "metrics.jsonl"} <= names
    assert run(0.5) == run(0.25) == 27
    assert stored(tmp_path) == files
    assert run(1) == clock.seconds == 55


@pytest.mark.slow
def test_on_the_real_model_greedy_output_equals_transformers_generate(cli, tmp_path):
    texts = ["Write a Python function that reverses a list.", "What is the capital of France?"]
    data = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in texts])
    flags = "--target", DEFAULT_TARGET, "--precision", "fp32", "--out", tmp_path
    cli("prepare", *flags, "--data", data, "--max-new-tokens", 24)
    cli("train", *flags, "--steps", 25, "--global-batch", 1, "--loss-vocabulary", 512)
    speculator = Speculator.from_pretrained(tmp_path / "draft", precision="fp32")
    results = speculator.generate(texts, max_new_tokens=48, tree_nodes=8)

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_TARGET, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET)
    for text, result in zip(texts, results, strict=True):
        prompt = tokenizer.apply_chat_template(
            tiny.chat(text)["messages"], add_generation_prompt=True
        )
        assert result.tokens == tiny.reference_answer(model, prompt["input_ids"], 48)
    produced = [count for result in results for count in result.produced]
    assert min(produced) == 1 < max(produced)
