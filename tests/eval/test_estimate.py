import json

import pytest
import torch

from blockdraft.data.shards import Sample
from blockdraft.eval import estimate, replay
from blockdraft.inference.models import Models
from blockdraft.inference.sequence import Request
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


def test_a_field_with_too_many_values_is_refused(cli, trained, tmp_path):
    path = tiny.write_jsonl(tmp_path / "log.jsonl", [{"prompt": "a", "id": n} for n in range(200)])
    shown = cli(
        "eval", "--draft", trained / "draft", "--prompts", path, "--group-by", "id", status=2
    )
    assert "over 100 values by" in shown.err
    assert "line 101" in shown.err
