import json

import pytest

from tests import forked


@pytest.mark.slow
def test_no_back_end_sends_over_twice_what_it_must(repository):
    script = repository / "train/communication.py"
    with forked.python(script, "--ranks", 8, "--micro-batches", 2) as job:
        assert job.wait() == 0, job.err
        results = json.loads(job.out)
    assert results["weights"] > 1e9
    ratios = {step["backend"]: step["ratio"] for step in results["steps"]}
    assert set(ratios) == {"ddp", "fsdp2", "zero1", "zero2", "zero3"}
    for backend, ratio in ratios.items():
        assert 0.99 < ratio < 2, backend  # below 1, a collective would have gone uncounted
    assert ratios["fsdp2"] < 1.1  # as it gathers in bf16
