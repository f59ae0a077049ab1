import sys

import pytest

from tests import forked

COUNT_WORKERS = """
import psutil, torch
from blockdraft.serve.workers import release_workers
from tests.serve.process import wait_until

torch.set_num_threads(3)
threads = psutil.Process().num_threads
torch.ones(10**6).sum()
with_workers = threads()
release_workers()
wait_until(lambda: threads() == with_workers - 2)
assert torch.ones(10**6).sum() == 10**6
assert threads() == with_workers
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP needs it")
def test_a_thread_gives_up_its_workers_and_gets_new_ones(tmp_path, repository):
    (script := tmp_path / "count.py").write_text(COUNT_WORKERS)
    with forked.python(script, cwd=repository) as job:
        assert job.wait() == 0, job.err
