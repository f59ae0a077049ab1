"""The stages of a run, each from settings to files in one run folder."""
