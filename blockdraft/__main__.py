"""The entry point of `python -m blockdraft` and `accelerate launch -m blockdraft`."""

import atexit
import os
import sys

from blockdraft.cli import main

status = 1  # of an uncaught exception


def leave() -> None:
    """End before the interpreter is torn down.

    A process group's threads outlive it. One that frees a tensor during the teardown aborts the
    process, and the launcher then reports a finished job as failed (pytorch#179291).
    """
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        atexit.register(leave)  # before the libraries' own handlers, so it runs after them
    try:
        status = main()
    except SystemExit as request:  # from --help
        status = int(bool(request.code))
    sys.exit(status)
