"""In fp32, a served answer depends on its request alone."""

from dataclasses import replace

import numpy as np
import pytest

from blockdraft.config import Sampling
from blockdraft.inference import models as models_module
from blockdraft.inference import tuning
from blockdraft.inference.corpus import Corpus, Text
from blockdraft.inference.prefix_cache import PrefixCache
from blockdraft.inference.sequence import Request
from tests import tiny
from tests.inference.test_engine import sloped_costs, tokens_of

SYSTEM = tiny.ids(30).tolist()
PROMPTS = [SYSTEM + tiny.ids(1 + 2 * n, n + 1).tolist() for n in range(8)]
NEW_TOKENS = 16


@pytest.fixture
def measured(monkeypatch):
    """For each measurement of costs, whether it had a draft."""
    found = []

    def measure(target, proposer, sampling):
        found.append(proposer is not None)
        return replace(sloped_costs(sampling), block_size=4 if proposer else 1)

    monkeypatch.setattr(tuning, "measure_costs", measure)
    return found


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.9, top_p=0.95)])
def test_an_answer_is_the_same_in_every_way_of_serving_it(sampling, measured, monkeypatch):
    monkeypatch.setitem(models_module.SERVING_CHUNK, "cpu", 16)
    model = tiny.model()
    target = tiny.target(model)
    models = tiny.models(target, tiny.draft(target))
    requests = [
        Request(prompt, NEW_TOKENS, replace(sampling, seed=n)) for n, prompt in enumerate(PROMPTS)
    ]
    expected = tokens_of(models.plain_engine().generate(requests))
    if not sampling.temperature:
        assert expected == [tiny.reference_answer(model, each, NEW_TOKENS) for each in PROMPTS]

    assert tokens_of(models.serving_engine(1, None).generate(requests)) == expected
    prefixes = PrefixCache(2**30)
    engine = models.serving_engine(8, prefixes)
    assert tokens_of(engine.generate(requests)) == expected

    swapped = replace(models, draft=tiny.draft(target, seed=1)).serving_engine(8, prefixes)
    for each in (engine, swapped):
        cached = each.generate(requests)
        assert tokens_of(cached) == expected
        assert [answer.cached_tokens + 1 for answer in cached] == list(map(len, PROMPTS))

    predictions = expected[:4] + expected[:4]
    predicted = swapped.generate(
        replace(request, prediction=own) for request, own in zip(requests, predictions, strict=True)
    )
    assert tokens_of(predicted) == expected
    accepted = [each.predicted_tokens for each in predicted]
    assert 2 * max(accepted[4:]) < min(accepted[:4])


def test_costs_are_measured_up_front_and_pass_to_new_weights_with_what_was_learned(measured):
    target = tiny.target()
    models = tiny.models(target, None)
    models.serving_engine(2, None)
    assert measured == [False, False]
    replace(models, draft=tiny.draft(target)).measure_serving_costs()
    assert measured == [False, False, True, True]

    engine = models.serving_engine(2, None)
    first_offsets = list(engine.planner.builder.without_draft.offsets)
    engine.generate([Request(SYSTEM, 9, Sampling(1.0, top_p=0.5, repetition_penalty=1.2))])
    swapped = replace(models, draft=tiny.draft(target, seed=1)).serving_engine(2, None)
    assert swapped.planner.builder.without_draft.offsets != first_offsets
    swapped.generate([Request(SYSTEM, 9)])
    assert len(measured) == 4


@pytest.mark.parametrize("nodes", [None, 8])
def test_a_running_sequence_gains_from_a_new_corpus(nodes, measured):
    models = tiny.models(tiny.target(), None)
    request = Request(SYSTEM, 30)
    (expected,) = models.plain_engine().generate([request])
    engine = models.serving_engine(1, None, nodes=nodes)
    sequence = engine.submit(request)
    for _ in range(4):
        engine.step()
    text = Text(np.array(expected.ids), len(SYSTEM))
    models.tuning.use_corpus(engine, Corpus([text]))
    list(engine.run())
    assert sequence.tokens == expected.tokens
    assert sequence.produced[:3] == [1, 1, 1]
    assert len(sequence.produced) < 18
