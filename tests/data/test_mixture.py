from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from blockdraft.data.domains import Mixture


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.05, 20)), min_size=1, max_size=4))
def test_domains_are_drawn_by_weight_and_their_answers_evenly(domains):
    sizes, weights = zip(*domains, strict=True)
    mixture = Mixture([[(d, n) for n in range(size)] for d, size in enumerate(sizes)], weights)
    drawn = [mixture.at(0, place) for place in range(2100)]
    for domain, size in enumerate(sizes):
        for stretch in (drawn[:40], drawn[990:1030], drawn):
            found = sum(d == domain for d, _ in stretch)
            expected = len(stretch) * weights[domain] / sum(weights)
            assert abs(found - expected) <= 3 + 0.005 * len(stretch)
        visits = [Counter(drawn)[domain, n] for n in range(size)]
        assert max(visits) - min(visits) <= 1
