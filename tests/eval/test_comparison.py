import json
import random
from string import ascii_letters

import pytest

from blockdraft import Speculator
from blockdraft.eval.answered import Answered
from blockdraft.eval.comparison import Matched, comparison
from blockdraft.inference.sequence import Request, Sequence
from tests import tiny
from tests.conftest import in_process


def asking(name, count):
    return [{"prompt": f"{name} {n} {ascii_letters[n % 52]}"} for n in range(count)]


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    """Trained for a shorter and a longer time, on a target that looks at its last token alone."""
    folder = tmp_path_factory.mktemp("drafts")
    model = tiny.model()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    model.save_pretrained(folder / "target")
    tiny.tokenizer(template=None).save_pretrained(folder / "target")
    data = tiny.write_jsonl(folder / "training.jsonl", asking("old", 60))
    flags = "--target", folder / "target", "--data", data, "--max-new-tokens", 10
    assert in_process("prepare", *flags, "--out", folder / "data") == 0
    tiny.write_jsonl(folder / "later.jsonl", asking("new", 50))
    for name, steps in (("worse", 20), ("better", 50)):
        flags = "--steps", steps, "--global-batch", 4, "--learning-rate", 0.005, "--block-size", 3
        assert in_process("train", "--data", folder / "data", *flags, "--out", folder / name) == 0
    return folder


@pytest.fixture
def compare(cli, drafts, tmp_path):
    def run(draft, against, *flags, status=0, prompts=("later.jsonl",)):
        pair = "--draft", drafts / draft / "draft", "--against", drafts / against / "draft"
        flags += "--max-new-tokens", 10
        files = [drafts / name for name in prompts]
        shown = cli(
            "compare", *pair, "--prompts", *files, *flags, "--json", tmp_path / "o", status=status
        )
        return json.loads((tmp_path / "o").read_text()), shown

    return run


def test_the_better_of_two_drafts_wins_from_50_prompts_on_either_side(compare):
    results, shown = compare("better", "worse", "--gate")
    assert (results["winner"], results["overall"]["prompts"]) == ("draft", 50)
    assert "Winner: --draft" in shown.out
    reverse, _ = compare("worse", "better", "--gate", status=3)
    assert reverse["winner"] == "against"
    assert reverse["overall"]["ratio"] == pytest.approx(1 / results["overall"]["ratio"])


def test_a_draft_does_not_beat_itself_on_new_answers(compare):
    flags = "--sample", 20, "--temperature", 1
    results, shown = compare("better", "better", *flags)
    assert (results["winner"], results["overall"]["ratio"]) == (None, 1)
    assert results["overall"]["prompts"] == 20
    assert "No winner" in shown.out


def test_logged_answers_are_replayed_as_eval_replays_them(cli, compare, drafts, tmp_path):
    results = Speculator.from_pretrained(drafts / "worse/draft").generate(list("abcdefghijkl"), 6)
    chats = [tiny.chat(f"{n}", each.text + "the end") for n, each in enumerate(results)]
    log = tiny.write_jsonl(tmp_path / "log.jsonl", chats)
    compared, _ = compare("better", "worse", "--estimate", prompts=[log])
    flags = "--prompts", log, "--estimate", "--json", tmp_path / "e"
    for side, name in (("draft", "better"), ("against", "worse")):
        cli("eval", "--draft", drafts / name / "draft", *flags)
        expected = json.loads((tmp_path / "e").read_text())["overall"]["acceptance_length"]
        assert compared["overall"][side]["acceptance_length"] == pytest.approx(expected)
    assert compared["overall"]["ratio"] > 1


def test_prompts_that_a_draft_trained_on_decide_nothing(compare):
    flags = "--gate", "--sample", 50
    results, shown = compare("better", "worse", *flags, status=3, prompts=["training.jsonl"])
    domain = results["domains"]["training"]
    assert (domain["prompts"], domain["seen_prompts"], results["winner"]) == (3, 57, None)
    assert "neither draft trained on" in shown.out


def pairs(random, count, gain):
    """Answers of very unlike difficulty, which only pairing sees through."""

    def answered(passes):
        answer = Sequence(Request([0], 1), 0, [0], [1] * round(passes * random.uniform(0.9, 1.1)))
        return Answered(answer, {"lookup": [1]})

    difficulties = [random.uniform(20, 200) for _ in range(count)]
    return [Matched(answered(each / gain), answered(each)) for each in difficulties]


@pytest.mark.parametrize(("gain", "least", "most"), [(1, 0, 12), (1.06, 190, 200)])
def test_of_200_comparisons_few_crown_an_equal_and_nearly_all_a_gain_of_6_percent(
    gain, least, most
):
    seeded = random.Random(0)
    found = [
        comparison({"a": pairs(seeded, 50, gain)}, {"a": 50}, {"a": 0}, {}) for _ in range(200)
    ]
    assert least <= sum(each["winner"] == "draft" for each in found) <= most


def test_the_winner_is_that_of_the_larger_traffic():
    seeded = random.Random(0)
    domains = {"a": pairs(seeded, 40, 1.3), "b": pairs(seeded, 40, 1 / 1.3)}
    for traffic, winner in (({"a": 900, "b": 100}, "draft"), ({"a": 100, "b": 900}, "against")):
        results = comparison(domains, traffic, {"a": 0, "b": 0}, {})
        assert [each["winner"] for each in results["domains"].values()] == ["draft", "against"]
        assert results["winner"] == winner
