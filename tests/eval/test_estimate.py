import json

import pytest
import torch

from blockdraft.commands import evaluation
from blockdraft.config import ColumnSettings, Selection
from blockdraft.data.shards import Sample
from blockdraft.eval import estimate, prompts, replay
from blockdraft.formats.card import Card, Contexts
from blockdraft.inference.models import Models
from blockdraft.inference.sequence import Request
from blockdraft.target.chat import Chat
from tests import tiny


@pytest.mark.parametrize("anchors", [5, 128])
def test_the_estimate_has_the_passes_of_the_real_loop(trained, anchors, monkeypatch):
    monkeypatch.setattr(replay, "ANCHORS_AT_ONCE", anchors)
    models = Models.load(str(trained / "draft"), precision="fp32")
    requests = [Request(models.encode(f"Count to {n}" + "!" * (n % 7)), 40) for n in range(8)]
    counts = set()
    for real in models.chain_engine().generate(requests):
        prompt = real.request.prompt
        sample = Sample(torch.tensor(prompt + real.tokens), len(prompt))
        replayed = estimate.Replayer(models.draft, models.target).teacher_forced(sample)
        answer, agreeing = replayed.answer, replayed.agreeing
        assert answer.produced[:-3] == real.produced[:-3]  # the loop shortens its last blocks
        assert (sum(answer.produced), all(agreeing)) == (sum(real.produced), True)
        counts |= set(answer.produced)
    assert counts == {1, 2, 3, 4}


def test_a_runs_estimate_is_its_decoded_acceptance_with_no_speeds(cli, trained, tmp_path):
    found = []
    for flags in (["--estimate"], ["--max-new-tokens", 16, "--timed", 0]):
        cli("eval", "--run", trained, *flags, "--json", tmp_path / "out.json")
        found.append(json.loads((tmp_path / "out.json").read_text())["domains"]["held_out"])
    assert found[0]["acceptance_length"] == pytest.approx(found[1]["acceptance_length"], rel=0.01)
    assert (found[0]["speedup"], found[0]["target_agreement"]) == (None, 1)


def test_a_log_is_split_by_a_field_and_each_request_counts_once(cli, trained, tmp_path):
    def request(team, *turns):
        answer = {"choices": [{"message": {"content": turns[-1]}}]}
        return {
            "request": tiny.chat(*turns[:-1]) | {"metadata": {"Team": team}},
            "response": answer,
        }

    log = [
        request("a", "Hi", "One"),
        request("a", "Hi", "One", "More", "Three"),
        request(7, "Yo", "x"),
    ]
    log += [request(None, "Hm", "Two"), {"request": tiny.chat("Unanswered")}]
    flags = "--prompts", tiny.write_jsonl(tmp_path / "log.jsonl", log), "--group-by", "team"
    shown = cli(
        "eval", "--draft", trained / "draft", *flags, "--estimate", "--json", tmp_path / "o"
    )
    domains = json.loads((tmp_path / "o").read_text())["domains"]
    tokens = {name: domain["tokens"] for name, domain in domains.items()}
    assert tokens == {"(none)": 4, "7": 2, "a": 10}
    assert "come from another model" in shown.out
    assert "Skipped 1 as it has no answer" in shown.err


def test_all_turns_takes_every_answer_of_a_chat(cli, trained, tmp_path):
    path = tiny.write_jsonl(tmp_path / "log.jsonl", [tiny.chat("a", "b", "c", "d")])
    flags = "--draft", trained / "draft", "--prompts", path, "--estimate", "--json", tmp_path / "o"
    for more, count in (([], 1), (["--all-turns"], 2)):
        cli("eval", *flags, *more)
        assert json.loads((tmp_path / "o").read_text())["domains"]["log"]["prompts"] == count


def test_the_estimate_has_the_default_max_length_of_prepare(cli, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "DEFAULT_LENGTH", 100)  # the target's context is 512
    log = tiny.write_jsonl(tmp_path / "log.jsonl", [tiny.chat("a" * n, "b") for n in (1, 200)])
    flags = "--draft", trained / "draft", "--prompts", log, "--estimate"
    skipped = "Skipped 1 as its prompt leaves no room within --max-length 100"
    assert skipped in cli("eval", *flags).err
    assert skipped in cli("compare", *flags, "--against", trained / "draft").err
    assert "Skipped" not in cli("eval", *flags, "--max-length", 300).err
    assert evaluation.replayed_length([Card(), Card(contexts=Contexts(1, 2, 9000))]) == 9000


@pytest.mark.parametrize("count", [{"limit": 3}, {"sample": 3}])
def test_a_limit_counts_usable_answers_however_late_they_come(count, tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "SPARE", 1)  # so that 100 are kept at first
    records = [tiny.chat(f"Unanswered {n}") for n in range(300)]
    records += [tiny.chat("Too long " * 9, "No"), *(tiny.chat("Hi", each) for each in "abc")]
    log = tiny.write_jsonl(tmp_path / "log.jsonl", records)
    read = prompts.Prompts.read(Selection(prompts=[str(log)], **count), ColumnSettings())
    assert len(read.files["log"]) == 100
    assert read.has_answers
    chat = Chat(tiny.tokenizer())
    samples = read.answered(chat, 40, {tiny.END})["log"]
    assert sorted(chat.text(sample.answer) for sample in samples) == ["a", "b", "c"]


def test_a_domain_is_named_without_its_files_compression():
    files = ["a.jsonl.gz", "b.csv.bz2", "logs/c.jsonl.xz", "d.json.ZST", "e.v2.jsonl"]
    assert list(prompts.named_sources(files)) == ["a", "b", "c", "d", "e.v2"]


def test_a_field_with_too_many_values_is_refused(cli, trained, tmp_path):
    path = tiny.write_jsonl(tmp_path / "log.jsonl", [{"prompt": "a", "id": n} for n in range(200)])
    shown = cli(
        "eval", "--draft", trained / "draft", "--prompts", path, "--group-by", "id", status=2
    )
    assert "over 100 values by" in shown.err
    assert "line 101" in shown.err
