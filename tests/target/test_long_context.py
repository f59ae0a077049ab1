import json

import pytest
import torch

from blockdraft.inference.engine import Engine
from blockdraft.inference.sequence import Request
from blockdraft.target.loading import load_target
from blockdraft.target.trace import Trace, traces
from tests import tiny
from tests.families import FAMILIES, LONGROPE, plain, publish

LONG = {"max_position_embeddings": 2048, "initializer_range": 0.1}


@pytest.mark.parametrize(
    ("family", "window"), [("llama", {}), ("mistral", {"sliding_window": 600})]
)
def test_a_prompt_of_several_chunks_gives_the_tokens_and_features_of_one_pass(family, window):
    model, ids = tiny.model(family, **LONG, **window), tiny.ids(1100)
    target = tiny.target(model)
    expected = tiny.reference_answer(model, ids.tolist(), 6)
    for engine in (tiny.engine(target, tiny.draft(target)), Engine(target, trace_taps=(1,))):
        (answer,) = engine.generate([Request(ids.tolist(), 6)])
        assert answer.tokens == expected

    wanted = [(ids, torch.tensor([3, 1099])), (ids, torch.tensor([700]))]
    states = model(ids[None], output_hidden_states=True).hidden_states[2][0]
    for trace in (*traces(target, wanted, (1,)), Trace.join(answer.traces[:1])):
        found = trace.features.float()
        torch.testing.assert_close(found, states[: len(found)], rtol=0.01, atol=1e-3)
    assert len(answer.traces[0].features) == 1100


def test_a_longrope_target_says_that_it_stops_at_its_short_context(tmp_path, capsys):
    model = publish(FAMILIES["phi4"], tmp_path)
    target = load_target(str(tmp_path))
    assert "past 128 tokens, so a prompt and its answer stop" in capsys.readouterr().err
    prompt = tiny.ids(122).tolist()
    (answer,) = tiny.engine(target, tiny.draft(target)).generate([Request(prompt, 20)])
    assert answer.tokens == tiny.reference_answer(model, prompt, 6)
    assert answer.finish_reason == "length"


def test_with_its_long_factors_throughout_a_longrope_target_goes_on(tmp_path, capsys):
    model = publish(plain("", "phi3", LONGROPE), tmp_path)
    path = tmp_path / "config.json"
    stated = json.loads(path.read_text())
    stated["rope_scaling"]["short_factor"] = stated["rope_scaling"]["long_factor"]
    path.write_text(json.dumps(stated))
    target = load_target(str(tmp_path))
    assert "LongRoPE" not in capsys.readouterr().err
    prompt = tiny.ids(140).tolist()
    (answer,) = tiny.engine(target, tiny.draft(target)).generate([Request(prompt, 20)])
    assert answer.tokens == tiny.reference_answer(model, prompt, 20)
