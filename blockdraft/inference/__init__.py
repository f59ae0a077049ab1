"""Lossless speculative decoding. Start with `engine.py`, then `runner.py`."""
