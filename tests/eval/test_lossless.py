import json
from dataclasses import replace

import pytest

from blockdraft.config import Sampling
from blockdraft.eval.evaluation import seeded_requests
from blockdraft.eval.lossless import distribution, equality, python_share
from blockdraft.inference.engine import Engine
from blockdraft.inference.verification import RULES, Nodes, Rule, Tokenwise
from tests import tiny

PROMPTS = [tiny.ids(6, seed).tolist() for seed in range(24)]


def answered(target, sampling, draft=None):
    engine = tiny.engine(target, draft, None, 24) if draft else Engine(target, max_batch_size=24)
    return engine.generate(seeded_requests(PROMPTS, sampling, 40))


@pytest.fixture
def check(cli, trained, prompts, tmp_path):
    def run(*flags, status=0):
        flags += "--draft", trained / "draft", "--prompts", prompts, "--max-new-tokens", 16
        shown = cli("check", *flags, "--tree-nodes", 6, "--json", tmp_path / "o", status=status)
        return shown.out, json.loads((tmp_path / "o").read_text())

    return run


@pytest.mark.parametrize("verify", ["coupled", "rejection"])
def test_a_sound_loop_passes_every_check(check, verify):
    shown, results = check("--verify", verify, "--top-p", 0.9, "--repetition-penalty", 1.2)
    assert results["passed"]
    assert shown.count("8 of 8 answers equal plain decoding") == 4
    assert results["checks"]["distribution"]["tokens"] > 100
    assert "greedy answers whose Python parses" in shown


def test_a_loop_that_keeps_wrong_guesses_fails_them_all(check, monkeypatch):
    def credulous(nodes, chosen):
        if chosen.shape[1] > 1:  # the first guess stands if it is even
            chosen[:, 0] = nodes.tokens[:, 1].abs() // 2 * 2
        return sound(nodes, chosen)

    sound = Nodes.path
    verify = Rule.verify
    # A token is then chosen at every node, and not only where a sound loop would need one.
    monkeypatch.setattr(Rule, "verify", lambda *inputs: verify(*inputs[:-1], False))
    monkeypatch.setattr(Nodes, "path", credulous)
    shown, results = check("--limit", 24, status=1)
    assert not any(each["passed"] for each in results["checks"].values())
    assert "FAIL  greedy chain" in shown
    assert "no near tie" in shown


@pytest.mark.parametrize(("temperature", "passes"), [(1.0, True), (0.8, False), (1.25, False)])
def test_the_distribution_test_notices_another_temperature(temperature, passes):
    target = tiny.target()
    answers = answered(target, Sampling(temperature))
    assert distribution(target, Sampling(1.0), answers)["passed"] == passes


def test_the_distribution_test_notices_a_rule_that_accepts_too_much(monkeypatch):
    class Lenient(Tokenwise):
        def accept(self, p, q, ratios, test):
            return super().accept(p, q, ratios * 1000, test)

    target, sampling = tiny.target(), Sampling(1.0, verify="tokenwise")
    for rule, passes in ((Tokenwise, True), (Lenient, False)):
        monkeypatch.setitem(RULES, "tokenwise", rule)
        answers = answered(target, sampling, tiny.draft(target))
        assert distribution(target, sampling, answers)["passed"] == passes


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8), Sampling(0.8, top_p=0.9)])
def test_what_bf16_rounds_the_other_way_is_a_near_tie_and_other_changes_are_not(sampling):
    model = tiny.model(initializer_range=0.1).bfloat16()
    target = tiny.target(model)
    head = model.get_output_embeddings().weight.data
    head[::2] *= 1 + 2**-7  # by one step of bf16, as another order of sums would
    plain = answered(target, sampling)
    found = equality(target, answered(tiny.target(model), sampling), plain)
    assert found["passed"]
    assert found["differences"]
    for tokens in (lambda own: own[:9], lambda own: [*own[:9], (own[9] + 1) % 256]):
        wrong = [replace(answer, tokens=tokens(answer.tokens)) for answer in plain]
        differences = equality(target, wrong, plain)["differences"]
        assert [(each["position"], each["near_tie"]) for each in differences] == [(9, False)] * 24


def test_python_is_found_in_fences_and_bare_and_is_never_run():
    texts = [
        "Use:\n```python\nraise SystemExit\n```\nand\n```sh\nls -l /\n```",
        "```py\ndef f(:\n```",
        "Cut short:\n```python\nx = [1,",
        "def f():\n    return 1",
        "No code here.",
    ]
    assert python_share(texts) == {"with_code": 4, "parse": 2}
