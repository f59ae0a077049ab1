"""Sampling, verification rules and the decoding loop."""
