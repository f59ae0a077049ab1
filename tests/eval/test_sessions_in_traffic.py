"""`forecast` on an agent's sessions."""

import pytest

from blockdraft.config import ColumnSettings
from blockdraft.eval import traffic
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.logged_sampling import LoggedSampling
from blockdraft.target.chat import Chat
from tests import tiny


def session(turns):
    return tiny.chat(*(f"{n:020}" for n in range(2 * turns))) | {"session_id": "a"}


def read(records, folder):
    log = str(tiny.write_jsonl(folder / "log.jsonl", records))
    found = traffic.read_traffic(
        {"log": log}, ColumnSettings(), RequestStyle(), None, LoggedSampling(), set()
    )
    return found["log"]


@pytest.mark.parametrize("saved_after", [[6], [2, 6], [1, 2, 3, 4, 5, 6]])
def test_each_turn_counts_once_however_often_the_session_was_saved(saved_after, tmp_path):
    found = read([session(turns) for turns in saved_after], tmp_path)
    assert sorted(example.turn for example in found.examples) == [1, 3, 5, 7, 9, 11]
    assert found.prompts == 6


def test_the_turns_that_are_tokenized_stand_for_a_whole_conversation(tmp_path, monkeypatch):
    monkeypatch.setattr(traffic, "MOST_PROMPTS", 20)
    found = read([session(100)], tmp_path)
    traffic.count_tokens([found], Chat(tiny.tokenizer()), {tiny.END}, guesses=3)
    figures = traffic.traffic_figures([found], traffic.Limits(3000, 100))
    assert figures["sampled_prompts"] == 20
    assert 30 < figures["too_long"] < 70  # a turn has 61 tokens, so 51 are
