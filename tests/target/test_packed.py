import os
import platform
import subprocess
import sys

import pytest

from blockdraft.target.packed import CACHE_VARIABLES

MANY_SHAPES = """
import psutil, torch
from blockdraft.target.packed import PackedLinear

layer = PackedLinear(torch.ones(48, 32), None)
before = psutil.Process().memory_info().rss
for rows in range(1, 601):
    assert layer(torch.ones(rows, 32))[-1, -1] == 32
print((psutil.Process().memory_info().rss - before) // 2**20)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 packs for oneDNN")
def test_memory_does_not_grow_with_the_count_of_prompt_lengths():
    """In a new process, as the caches read their capacities once. Unbounded, they take 335 MB."""
    environment = {key: text for key, text in os.environ.items() if key not in CACHE_VARIABLES}
    command = sys.executable, "-c", MANY_SHAPES
    shown = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert int(shown.stdout) < 200
