"""A log that grows, under one command that is repeated."""

import json
import shutil
from collections import Counter

import pytest

from blockdraft.data.prepare import Preparation
from blockdraft.formats.card import Card
from blockdraft.run.folder import RunFolder
from blockdraft.train import checkpoint, trainer
from blockdraft.train.trainer import Trainer
from tests import tiny


def read(path):
    return json.loads(path.read_text())


def questions(run, held_out=None):
    """The last user message of each stored prompt."""
    sides = (False, True) if held_out is None else (held_out,)
    texts = [tiny.tokenizer().decode(s.prompt) for h in sides for s in tiny.stored_samples(run, h)]
    return [text.rpartition("user\n")[2].partition("<|end|>")[0] for text in texts]


def asking(name, count):
    return [{"prompt": f"{name} {n}"} for n in range(count)]


def weights(run):
    return (run / "draft/model.safetensors").read_bytes()


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.fixture
def prepare(cli, target_folder, log, tmp_path):
    def run(records, *flags, data=(log,), status=0):
        tiny.write_jsonl(log, records)
        where = "--target", target_folder, "--data", *data, "--out", tmp_path / "run"
        return cli("prepare", *where, "--max-new-tokens", 4, *flags, status=status)

    return run


def test_three_days_answer_each_prompt_once_never_train_held_out_ones_and_keep_the_better_draft(
    cli, target_folder, log, tmp_path, monkeypatch
):
    drawn = set()
    draw = Trainer.draw

    def watched_draw(self, data, step):
        items = draw(self, data, step)
        drawn.update(item.sample.fingerprint for item in items)
        return items

    monkeypatch.setattr(Trainer, "draw", watched_draw)
    run = tmp_path / "run"
    command = "run", "--target", target_folder, "--data", log, "--out", run, "--steps", 40
    command += "--max-new-tokens", 12, "--block-size", 3, "--global-batch", 8, *tiny.MEMORIZING
    records = []
    held_out = set()
    for day in (1, 2, 3):
        # Yesterday's sessions go on, and some of its prompts come again.
        records += [{"prompt": f"day {day}: {n}", "session_id": n + 10 * day} for n in range(40)]
        records += records[:5]
        tiny.write_jsonl(log, records)
        if day == 3:  # a night on which training diverges
            kept = weights(run)
            monkeypatch.setattr(trainer, "learning_rate_factor", lambda *_: 300.0)
        shown = cli(*command)

        assert Counter(questions(run)) == Counter({each["prompt"] for each in records})
        assert read(run / "data/manifest.json")["counts"]["prompts"] == 40 * day
        assert read(run / "run.json")["train"]["steps"] == 40 * day
        now = {sample.fingerprint for sample in tiny.stored_samples(run, held_out=True)}
        assert held_out < now
        held_out = now
        assert not held_out & (drawn | Card.read(str(run / "draft")).seen)
        assert read(run / "report.json")["domains"]["held_out"]["prompts"] == len(held_out)

    sides = {text: side for side in (False, True) for text in questions(run, side)}
    assert len({(r["session_id"], sides[r["prompt"]]) for r in records}) == 60
    assert "made no better draft" in shown.err
    assert weights(run) == kept
    assert read(run / "run.json")["train"]["is_replaced"] is False

    before = {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}
    assert "no record is new" in cli(*command).err
    assert {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()} == before

    # The bad night does not spoil the next.
    monkeypatch.undo()
    tiny.write_jsonl(log, records + asking("day 4:", 40))
    assert "starts from" in cli(*command).err
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").open()]
    assert sum(losses[120:125]) < sum(losses[:5]) < sum(losses[115:120])


def test_a_round_learns_the_new_traffic_and_keeps_the_old(cli, log, tmp_path):
    target = tiny.save_target(tmp_path / "target", eos_token_id=None)
    run = tmp_path / "run"
    command = "run", "--target", target, "--data", log, "--out", run, "--answers", "keep"
    command += "--steps", 160, "--global-batch", 8, "--learning-rate", 0.005, "--block-size", 3
    command += "--max-new-tokens", 4, "--group-by", "app"
    old = [tiny.chat(f"a {n}", "abcdefgh" * 3) | {"app": "old"} for n in range(40)]
    new = [tiny.chat(f"b {n}", "zyxwvuts" * 3) | {"app": "new"} for n in range(40)]
    tiny.write_jsonl(log, old)
    cli(*command)
    tiny.write_jsonl(log, new)  # the log was rotated
    shown = cli(*command)

    assert f"{log} 67% (38 answers), {log} 33% (38 new answers)" in shown.err
    assert "made a better draft" in shown.err
    report = read(run / "report.json")
    earlier, newest = report["validation"].values()
    assert newest["after"] > 1.3 * newest["before"]
    assert earlier["after"] > 0.9 * earlier["before"]
    assert {name: each["prompts"] for name, each in report["domains"].items()} == {
        "new": 2,
        "old": 2,
    }
    rates = [json.loads(line)["learning_rate"] for line in (run / "metrics.jsonl").open()]
    assert [rate / 2 for rate in rates[:160]] == rates[160:]
    assert Card.read(str(run / "draft")).round == 2
    assert tiny.tokenizer().decode(RunFolder(run).held_out_samples()[0].answer).startswith("zyx")


def test_the_loss_of_a_later_round_covers_the_new_answers_tokens(cli, prepare, tmp_path):
    run = tmp_path / "run"
    for answer in ("abcd", "wxyz"):
        prepare([tiny.chat(f"{answer} {n}", answer) for n in range(4)], "--answers", "keep")
        cli("train", "--out", run, "--steps", 1, "--loss-vocabulary", 9)
    shortlist = checkpoint.newest(run / "checkpoints").tensors("model/")["shortlist"]
    assert tiny.tokenizer().decode(shortlist) == "abcdwxyz<|end|>"


def test_counts_are_for_the_round_and_older_records_are_not_new(prepare, tmp_path):
    run = tmp_path / "run"
    prepare(asking("old", 30), "--max-prompts", 10)
    records = asking("old", 30) + asking("new", 12)
    for count, total in ((5, 15), (5, 15), (8, 18), (50, 22)):
        prepare(records, "--max-prompts", count)
        kinds = Counter(text.split()[0] for text in set(questions(run)))
        assert (kinds, len(questions(run))) == ({"old": 10, "new": total - 10}, total)


def test_a_stopped_round_passes_its_unanswered_prompts_on(prepare, tmp_path, monkeypatch):
    add_chunk = Preparation._add_chunk

    def stopping(self, *arguments):
        add_chunk(self, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Preparation, "_add_chunk", stopping)
        prepare(asking("old", 30), "--batch-size", 2, status=1)
    assert len(questions(tmp_path / "run")) == 6
    prepare(asking("old", 30) + asking("new", 3))
    assert len(set(questions(tmp_path / "run"))) == len(questions(tmp_path / "run")) == 33


def test_a_log_that_only_lost_records_changes_nothing(prepare, tmp_path):
    prepare(asking("old", 12))
    manifest = (tmp_path / "run/data/manifest.json").read_bytes()
    assert "hold no new prompt" in prepare(asking("old", 12)[4:]).err
    assert (tmp_path / "run/data/manifest.json").read_bytes() == manifest


def test_a_further_file_is_new_and_other_records_of_the_same_prompt_are_not(prepare, log, tmp_path):
    prepare(asking("old", 4))
    tools = [{"type": "function", "function": {"name": "f"}}]  # which the template leaves out
    again = [record | {"tools": tools} for record in asking("old", 4)]
    today = tiny.write_jsonl(tmp_path / "today.jsonl", again + asking("new", 2))
    shown = prepare(asking("old", 4), data=(log, today))
    assert "4 skipped as an earlier round answered its prompt" in shown.err
    assert len(questions(tmp_path / "run")) == 6


def test_the_domains_that_grew_get_the_whole_budget(prepare, log, tmp_path):
    other = tiny.write_jsonl(tmp_path / "other.jsonl", asking("other", 20))
    flags = "--mix", 1, 1, "--max-prompts", 8
    for records in (asking("old", 20), asking("old", 20) + asking("new", 20)):
        for _ in range(2):
            prepare(records, *flags, data=(log, other))
    assert [len(questions(tmp_path / each)) for each in ("run", "run/source-2")] == [12, 4]


def test_a_damaged_list_of_prompts_is_named(prepare, tmp_path):
    prepare(asking("old", 4))
    (tmp_path / "run/data/round-00001.safetensors").write_bytes(b"cut")
    assert (
        "round-00001.safetensors is missing or damaged" in prepare(asking("old", 6), status=2).err
    )


def test_a_later_round_resumes_to_the_same_weights(cli, prepare, tmp_path):
    run = tmp_path / "run"
    train = "train", "--steps", 6, "--checkpoint-every", 3, "--global-batch", 2, "--out"
    prepare(asking("old", 20))
    cli(*train, run)
    prepare(asking("old", 20) + asking("new", 20))
    cli(*train, run)
    stopped = shutil.copytree(run, tmp_path / "stopped")
    last = "checkpoints/step-000000012.safetensors"
    (stopped / last).unlink()
    assert "Continuing from step 9" in cli(*train, stopped).err
    found, expected = (checkpoint.read(each / last, True) for each in (stopped, run))
    assert found.state.validation() == expected.state.validation()
    assert all(found.tensors()[name].equal(each) for name, each in expected.tensors().items())


def test_with_nothing_held_out_no_draft_is_shown_to_be_better(cli, prepare, tmp_path):
    run = tmp_path / "run"
    saved = []
    for count in (4, 8):
        prepare([record | {"session_id": "only"} for record in asking("turn", count)])
        shown = cli("train", "--out", run, "--steps", 2, "--checkpoint-minutes", 1e-9)
        saved.append(weights(run))
    assert saved[0] == saved[1]
    assert "none of the new answers is held out" in shown.err
    assert "has nothing to validate on" in shown.err


@pytest.mark.parametrize("is_answered", [False, True])
def test_a_turn_is_not_new_when_only_its_copy_is_left(is_answered, prepare, tmp_path):
    def request(session, turns):
        system = [{"role": "system", "content": f"Step {turns}"}]
        texts = [f"{session}-{n}" for n in range(2 * turns)]
        record = {"messages": system + tiny.chat(*texts[:-1])["messages"], "session_id": session}
        response = {"choices": [{"message": {"content": texts[-1]}}]} if is_answered else None
        return {"request": record, "response": response}

    prepare([request(session, turns) for session in "ab" for turns in (1, 2, 3)])
    shown = prepare([request("a", 3), request("b", 3), request("b", 4)])
    assert "Round 2: 1 prompts" in shown.err
    assert len(questions(tmp_path / "run")) == 7


def test_another_kept_answer_to_a_held_out_prompt_does_not_train(prepare, tmp_path):
    chats = [tiny.chat(f"ask {n % 30}", f"say {n}") | {"session_id": n} for n in range(120)]
    prepare(chats, "--answers", "keep", "--features", "live")
    training, held_out = (set(questions(tmp_path / "run", side)) for side in (False, True))
    assert held_out
    assert len(training) + len(held_out) == len(training | held_out) == 30


def test_a_stopped_domain_is_finished_when_another_has_grown(prepare, log, tmp_path, monkeypatch):
    other = tiny.write_jsonl(tmp_path / "other.jsonl", asking("other", 20))
    flags = "--mix", 1, 1, "--batch-size", 2
    add_chunk = Preparation._add_chunk

    def stopping(self, *arguments):
        add_chunk(self, *arguments)
        if "source-2" in self.folder.parts:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Preparation, "_add_chunk", stopping)
        prepare(asking("old", 4), *flags, data=(log, other), status=1)
    # Besides its one new record, the log gets some that the other domain has answered.
    moved = [{"prompt": text} for text in questions(tmp_path / "run/source-2")]
    prepare(asking("old", 5) + moved, *flags, data=(log, other))
    assert [len(questions(tmp_path / each)) for each in ("run", "run/source-2")] == [5, 20]
