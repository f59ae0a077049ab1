"""The draft: its config, its network and its heads."""
