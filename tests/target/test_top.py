import torch
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.target.top import greedy, largest

sizes = st.sampled_from([3, 64, 259, 4096, 49152])


@given(size=sizes, count=st.integers(1, 16), seed=st.integers(0, 99))
def test_the_largest_logits_are_those_of_topk(size, count, seed):
    logits = torch.randn(2, 3, size, generator=torch.Generator().manual_seed(seed))
    logits[0, 0] = logits[0, 0].sort().values  # all in one run
    values, ids = largest(logits, count)
    assert torch.equal(values, logits.topk(min(count, size)).values)
    assert torch.equal(logits.gather(-1, ids), values)


@given(size=sizes, levels=st.integers(1, 500), seed=st.integers(0, 99))
def test_the_greedy_token_is_that_of_argmax_also_in_a_tie(size, levels, seed):
    logits = torch.randint(levels, (2, 3, size), generator=torch.Generator().manual_seed(seed))
    assert torch.equal(greedy(logits.float()), logits.argmax(dim=-1))
