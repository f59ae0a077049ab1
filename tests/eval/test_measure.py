import json

import numpy as np
import pytest

from blockdraft.data.loops import loops
from blockdraft.eval.acceptance import acceptance, interval
from blockdraft.eval.lossless import first_difference
from blockdraft.inference.engine import Engine
from blockdraft.inference.sequence import Request, Sequence
from tests import tiny

REQUEST = Request(tiny.ids(6).tolist(), 200)


def test_acceptance_counts_verification_passes_and_leaves_out_the_prefill():
    answers = [Sequence(REQUEST, 0, [0] * 6, [4, 1]), Sequence(REQUEST, 0, [0] * 4, [2, 1])]
    assert acceptance(answers, guesses=3) == {
        "prompts": 2,
        "tokens": 10,
        "target_passes": 4,
        "acceptance_length": 2.0,
        "acceptance_length_interval": [1.0, 4.0],
        "acceptance_by_context": [{"up_to": 64, "target_passes": 4, "acceptance_length": 2.0}],
        "acceptance_by_position": [0.5, 0.25, 0.25],
    }
    _, unclipped = acceptance(answers, guesses=63)["acceptance_length_interval"]
    assert unclipped == pytest.approx(2 * (2.5 / 1.5) ** (12.706 / 2), 1e-3)


def test_a_pass_counts_under_the_length_of_its_context():
    answer = Sequence(Request([0] * 60, 99), 0, [0] * 12, [3, 1, 7])
    assert acceptance([answer], 7)["acceptance_by_context"] == [
        {"up_to": 64, "target_passes": 2, "acceptance_length": 2.0},
        {"up_to": 128, "target_passes": 1, "acceptance_length": 7.0},
    ]


@pytest.mark.parametrize("count", [4, 50])
def test_an_interval_covers_the_truth_19_times_in_20(count):
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        passes = random.integers(20, 100, count)
        low, high = interval([passes * random.uniform(1.2, 2.8, count)], [passes])
        covered += low < 2 < high
    assert 920 < covered < 975
    assert interval([[5]], [[2]]) is None


@pytest.mark.parametrize(("period", "expected"), [(79, True), (80, False)])
def test_an_answer_loops_when_under_80_percent_of_its_windows_are_distinct(period, expected):
    assert loops([index % period for index in range(107)]) == expected


def test_plain_decoding_scores_exactly_one():
    plain = Engine(tiny.target())
    result = tiny.measured({"chain": plain}, [REQUEST])
    assert (result["acceptance_length"], result["target_passes"]) == (1.0, 199)


def test_a_difference_is_reported_with_the_gap_between_the_top_logits():
    model, tokens = tiny.model(), tiny.ids(5).tolist()
    plain, ours = (Sequence(REQUEST, 0, each) for each in (tokens, [*tokens[:3], 0, 0]))
    best, second = (
        model(tiny.ids(9).new_tensor([REQUEST.prompt + tokens[:3]])).logits[0, -1].topk(2)[0]
    )
    found = first_difference(tiny.target(model), 1, ours, plain)
    gap = pytest.approx((best - second).item(), abs=1e-4)
    assert found == {"prompt": 1, "position": 3, "logit_gap": gap, "near_tie": False}


def test_in_bf16_the_report_lists_exactly_the_answers_that_differ():
    target = tiny.target(tiny.model(initializer_range=0.1).bfloat16())
    engine = tiny.engine(target, tiny.draft(target))
    requests = [Request(tiny.ids(6, seed).tolist(), 200) for seed in range(2)]
    ours, plain = engine.generate(requests), Engine(target).generate(requests)
    differing = [n + 1 for n in range(len(requests)) if ours[n].tokens != plain[n].tokens]
    found = tiny.measured({"chain": engine}, requests)["differences"]
    assert [each["prompt"] for each in found] == differing
    assert all(each["logit_gap"] < 0.1 and each["near_tie"] for each in found)


def test_eval_gives_one_entry_for_each_file_as_a_table_and_as_json(cli, trained, prompts, tmp_path):
    flags = "--limit", 6, "--timed", 5, "--max-new-tokens", 16, "--json", tmp_path / "out.json"
    flags += "--tree-nodes", 6
    shown = cli("eval", "--run", trained, "--prompts", prompts, f"[b]again={prompts}", *flags)
    results = json.loads((tmp_path / "out.json").read_text())
    assert (results["schema_version"], results["settings"]["temperature"]) == (1, 0)
    assert list(results["domains"]) == ["held_out", "counting", "[b]again"]
    domain = results["domains"]["counting"]
    assert (domain["prompts"], domain["timed_prompts"], domain["differences"]) == (6, 5, [])
    assert domain["acceptance_length"] == (domain["tokens"] - 6) / domain["target_passes"] > 1.5
    assert domain["acceptance_length"] == pytest.approx(1 + sum(domain["acceptance_by_position"]))
    assert domain["speedup"] == domain["tokens_per_second"] / domain["plain_tokens_per_second"]
    tuned = domain["tuned"]
    assert tuned.keys() - domain.keys() == set()
    assert (tuned["prompts"], tuned["differences"]) == (5, [])
    assert tuned["acceptance_length"] > 1.5
    row = next(line for line in shown.out.splitlines() if "[b]again" in line)
    assert f"{domain['acceptance_length']:.2f}" in row
