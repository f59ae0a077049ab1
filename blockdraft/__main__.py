"""The entry point of `python -m blockdraft` and `accelerate launch -m blockdraft`."""

import sys

from blockdraft.cli import main

if __name__ == "__main__":
    sys.exit(main())
