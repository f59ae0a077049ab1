"""Eval results as one self-contained page."""
