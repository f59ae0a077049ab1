"""A run: its folder, its plan, and the stages that prepare, train and report."""
