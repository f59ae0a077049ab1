"""The OpenMP workers of a server's threads, of which only one thread at a time should have any.

Each thread that runs torch on a CPU gets workers of its own. Once all of them outnumber the cores,
GNU OpenMP has them sleep between operators, and decoding loses about a third of its speed.
"""

import ctypes
import sys
from functools import cache

import torch

SOFT = 1  # omp_pause_soft, which keeps the thread's settings


@cache
def openmp() -> ctypes.CDLL | None:
    """Through torch's own library, so that it is the one that torch has loaded."""
    has_gnu_openmp = sys.platform == "linux" and torch.backends.openmp.is_available()
    return ctypes.CDLL(torch._C.__file__) if has_gnu_openmp else None


def release_workers() -> None:
    """Those of this thread. Its next operator starts new ones."""
    if (library := openmp()) is not None:
        library.omp_pause_resource_all(SOFT)
