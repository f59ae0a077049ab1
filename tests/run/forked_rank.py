"""`python -m blockdraft` for a forked rank, which torchrun waits for unless it returns or fails."""

import sys

from blockdraft.cli import main

if status := main():
    sys.exit(status)
