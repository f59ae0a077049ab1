import pytest
import torch

from blockdraft.draft.attention import attend, block_sparse, visibility
from blockdraft.inference.engine import Engine
from blockdraft.inference.sequence import Request
from blockdraft.target.trace import Trace, traces
from tests import tiny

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


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("window", [None, 200])
def test_block_sparse_attention_skips_tiles_and_equals_the_dense_mask(window):
    torch.manual_seed(0)
    anchors = torch.rand(2, 700).topk(40).indices.sort().values
    mask = visibility(
        anchors, torch.tensor([8, 5]), 8, torch.arange(700)[None], window, window is not None
    )
    inputs = torch.randn(2, 4, 320, 16), torch.randn(2, 2, 1020, 16), torch.randn(2, 2, 1020, 16)
    sparse = block_sparse(mask)
    assert sparse.sparsity() > 0
    torch.testing.assert_close(attend(*inputs, sparse), attend(*inputs, mask))
