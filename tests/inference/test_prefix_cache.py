"""The radix tree alone. A token's stand-in for its KV is a hash of the text up to it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.inference import prefix_cache
from blockdraft.inference.prefix_cache import Computed, PrefixCache

WIDTH = 500  # so that tensors outweigh Python's objects
TOKEN_BYTES = 8 * (WIDTH + 1)


def hashes(ids):
    return torch.tensor([hash(tuple(ids[: n + 1])) for n in range(len(ids))], dtype=torch.long)


def store(cache, ids, state=None):
    kv = hashes(ids)[None, None, :, None].expand(-1, -1, -1, WIDTH)
    cache.store(ids, Computed([kv], hashes(ids)[:, None]).part, state)


def tensor_bytes(cache):
    """What the nodes keep alive, which for a view would be more than it shows."""
    parts = [node.computed for node in cache._by_use]
    return sum(t.untyped_storage().nbytes() for part in parts for t in (*part.kv, part.features))


@given(
    texts=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=12),
    max_bytes=st.sampled_from([0, 50_000, 10**9]),
)
def test_each_prefix_is_stored_once_and_found_again_within_the_limit(texts, max_bytes):
    cache = PrefixCache(max_bytes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefix_cache, "NODE_TOKENS", 5)
        for ids in texts:
            store(cache, ids)
            assert tensor_bytes(cache) <= cache.nbytes <= max_bytes
    for ids in texts:
        prefix = cache.find([*ids, 7])
        features = [value for part in prefix.parts for value in part.features[:, 0].tolist()]
        kv = [value for part in prefix.parts for value in part.kv[0][0, 0, :, -1].tolist()]
        assert features == kv == hashes(ids)[: prefix.length].tolist()
    if max_bytes == 10**9:
        assert [cache.find(ids).length for ids in texts] == list(map(len, texts))
        distinct = {tuple(ids[: n + 1]) for ids in texts for n in range(len(ids))}
        assert tensor_bytes(cache) == len(distinct) * TOKEN_BYTES


def test_the_least_recently_used_text_goes_first_and_its_shared_start_stays():
    cache = PrefixCache(35 * TOKEN_BYTES)
    first, second, third = ([9] * 10 + [own] * 10 for own in range(3))
    store(cache, first)
    store(cache, second)
    cache.find(first)
    store(cache, third)
    assert [cache.find(ids).length for ids in (first, second, third)] == [20, 10, 20]


def test_a_long_conversation_keeps_its_newest_states_and_those_where_others_branch_off():
    cache = PrefixCache(10**9)
    ids = list(range(20))
    store(cache, [0, 1, 99])
    for length in range(2, 21, 2):
        store(cache, ids[:length], {0: [torch.tensor(length)]})
    found = [cache.find(ids[:length], needs_state=True) for length in range(2, 21)]
    assert all(prefix.state[0][0] == prefix.length for prefix in found)
    assert {prefix.length for prefix in found} == {2, 16, 18, 20}
