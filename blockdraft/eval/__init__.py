"""Acceptance and speed."""
