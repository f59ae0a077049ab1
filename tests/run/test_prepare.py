import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

from tests import tiny

ALTERNATING = (
    "{% if messages[0].role != 'user' %}{{ raise_exception('Start with a user') }}{% endif %}"
    + tiny.TEMPLATE
)


@pytest.fixture
def prepare(cli, target_folder, prompts, tmp_path):
    def run(*flags, target=target_folder, data=prompts, out=tmp_path / "run", status=0):
        where = "--target", target, "--data", data, "--out", out
        return cli("prepare", *where, *flags, status=status)

    return run


def samples(run):
    return [each for held_out in (False, True) for each in tiny.stored_samples(run, held_out)]


def contents(run):
    return [(each.ids.tolist(), each.start, each.held_out) for each in samples(run)]


def test_answers_are_those_of_transformers_generate(prepared, target_folder):
    model = AutoModelForCausalLM.from_pretrained(target_folder)
    assert len(samples(prepared)) == 24
    for sample in samples(prepared):
        assert tiny.tokenizer().decode(sample.prompt).endswith("<|start|>assistant\n")
        answer = sample.ids[sample.start :].tolist()
        assert answer == tiny.reference_answer(model, sample.prompt, 16)


def test_answers_at_the_limit_are_counted_as_cut_short_and_get_no_end_token(prepare, tmp_path):
    endless = tiny.save_target(tmp_path / "endless", eos_token_id=None)
    shown = prepare("--max-prompts", 10, "--max-new-tokens", 4, target=endless)
    assert "10 cut short" in shown.err
    assert [(len(s.ids) - s.start, s.cut) for s in samples(tmp_path / "run")] == [(4, True)] * 10


def test_a_row_that_the_template_refuses_is_reported_and_the_rest_are_kept(prepare, tmp_path):
    backwards = {"messages": tiny.chat("Hello", "Hi")["messages"][::-1]}
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [tiny.chat("A"), backwards, tiny.chat("B")])
    shown = prepare("--chat-template", ALTERNATING, "--max-new-tokens", 4, data=data)
    assert "a.jsonl line 2: the chat template refuses it (Start with a user)" in shown.err
    assert len(samples(tmp_path / "run")) == 2


def test_kept_answers_are_stored_as_they_were_logged(prepare, tmp_path):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [tiny.chat("A?", "One", "B?", "Two")])
    prepare("--answers", "keep", data=data)
    answers = [tiny.tokenizer().decode(s.ids[s.start :]) for s in samples(tmp_path / "run")]
    assert sorted(answers) == ["One<|end|>", "Two<|end|>"]


def test_continued_work_equals_work_done_at_once_in_other_batches(prepare, tmp_path):
    flags = "--max-new-tokens", 8, "--temperature", 0.8
    prepare(*flags, out=tmp_path / "whole")
    prepare(*flags, "--max-prompts", 9, "--batch-size", 2)
    first = tmp_path / "run/data/shard-000000000-0.arrow"
    written = first.stat().st_mtime_ns
    (tmp_path / "run/data/shard-000000009-0.arrow").write_bytes(b"not in the manifest")
    prepare(*flags, "--max-prompts", 24, "--batch-size", 5)
    assert contents(tmp_path / "run") == contents(tmp_path / "whole")
    assert first.stat().st_mtime_ns == written


@pytest.mark.parametrize("changed", ["data", "target", "chat_template", "max_new_tokens"])
def test_a_changed_setting_is_refused_by_name(changed, prepare, prepared, tmp_path):
    shutil.copytree(prepared, tmp_path / "run")
    value = {
        "data": tiny.write_jsonl(tmp_path / "other.jsonl", [{"prompt": "Other"}]),
        "target": tiny.save_target(tmp_path / "other", seed=1),
        "chat_template": "none",
        "max_new_tokens": 5,
    }[changed]
    shown = prepare("--" + changed.replace("_", "-"), value, status=2)
    assert f"other settings: {changed} was" in shown.err
    assert contents(tmp_path / "run") == contents(prepared)


def test_a_cache_that_cannot_fit_is_refused_before_anything_is_written(prepare, tmp_path):
    shown = prepare("--features", "cache", "--cache-gb", 1e-4, status=2)
    assert "needs about" in shown.err
    assert "--features live" in shown.err
    assert [path.name for path in (tmp_path / "run").glob("[!.]*")] == []


def test_the_cache_stays_within_its_budget(prepare, tmp_path):
    shown = prepare("--cache-gb", 5e-5, "--max-new-tokens", 16)
    assert 25_000 < sum(path.stat().st_size for path in tmp_path.glob("run/features/*")) <= 50_000
    assert "the target runs live for the rest" in shown.err


def test_data_of_a_later_format_is_refused(cli, prepared, tmp_path):
    manifest = shutil.copytree(prepared, tmp_path / "run") / "data/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    assert "format version 2" in cli("train", "--out", tmp_path / "run", status=2).err


def test_data_that_an_earlier_release_read_in_another_way_stays_and_trains(prepare, cli, tmp_path):
    prepare("--max-prompts", 9, "--max-new-tokens", 4)
    path = tmp_path / "run/data/manifest.json"
    stored = json.loads(path.read_text())
    stored["settings"]["readers"] -= 1
    stored["settings"]["data"] = "of another order"
    path.write_text(json.dumps(stored))
    assert "stays as it is" in prepare("--max-prompts", 20).err
    assert json.loads(path.read_text()) == stored
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [{"prompt": "Other"}])
    assert "data was" in prepare(data=other, status=2).err
    cli("train", "--out", tmp_path / "run", "--steps", 1)
