"""The adapter that runs a transformers model as a target."""
