"""Run folders whose log is read otherwise than when they were prepared.

Each is first prepared from records that lack what an earlier reader overlooked.
"""

import json

import pytest

from blockdraft.data.prepare import Preparation
from tests import tiny

EFFORT = "{{ reasoning_effort }}" + tiny.TEMPLATE


def requests(count, **options):
    return [{"request": tiny.chat(f"Ask {n}.") | options} for n in range(count)]


def sides(run):
    """Each stored prompt's number, with whether it is held out."""
    decode = tiny.tokenizer().decode
    samples = [sample for side in (False, True) for sample in tiny.stored_samples(run, side)]
    numbers = [int(decode(each.prompt).partition("Ask ")[2].partition(".")[0]) for each in samples]
    return sorted(zip(numbers, (each.held_out for each in samples), strict=True))


def remove_list(run):
    """As the first release left its data."""
    path = run / "data/manifest.json"
    stored = json.loads(path.read_text())
    del stored["rounds"], stored["checksums"]
    path.write_text(json.dumps(stored))
    (run / "data/round-00001.safetensors").unlink()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def prepare(cli, target_folder, tmp_path, run):
    def prepare(records, *flags, status=0):
        log = tiny.write_jsonl(tmp_path / "log.jsonl", records)
        flags += "--max-new-tokens", 2, "--features", "live", "--out", run
        return cli("prepare", "--target", target_folder, "--data", log, *flags, status=status)

    return prepare


def test_a_corrected_prompt_is_answered_on_the_side_of_its_session(prepare, run):
    prepare(requests(8), "--chat-template", EFFORT)
    before = sides(run)
    prepare(requests(8, reasoning_effort="high"), "--chat-template", EFFORT)
    assert sides(run) == sorted(2 * before)


def test_a_round_that_adds_no_answer_trains_no_further(cli, prepare, run):
    train = "train", "--out", run, "--steps", 1, "--features", "live", "--global-batch", 1
    prepare(requests(4))
    cli(*train)
    assert "Round 2 added 0" in prepare(requests(4, reasoning_effort="high")).err
    cli(*train)
    assert json.loads((run / "run.json").read_text())["train"]["steps"] == 1
    assert len(sides(run)) == 4


@pytest.mark.parametrize("correction", ["effort", "completions"])
def test_data_without_a_list_knows_its_prompts_as_they_were_read(correction, prepare, run):
    prepare(requests(8), "--chat-template", EFFORT)
    remove_list(run)
    before = sides(run)
    records = requests(10, reasoning_effort="high")
    if correction == "completions":
        records = [
            {"request": {"prompt": f"Ask {n}."}, "url": "/v1/completions"} for n in range(10)
        ]
    assert "Round 2: 2 prompts" in prepare(records, "--chat-template", EFFORT).err
    assert sides(run)[:8] == before


def test_stopped_data_without_a_list_passes_its_unanswered_prompts_on(prepare, run, monkeypatch):
    add_chunk = Preparation._add_chunk

    def stopping(self, *arguments):
        add_chunk(self, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Preparation, "_add_chunk", stopping)
        prepare(requests(12), "--batch-size", 2, status=1)
    remove_list(run)
    prepare(requests(14))
    assert [number for number, _ in sides(run)] == list(range(14))
