"""The target adapter and the draft network."""
