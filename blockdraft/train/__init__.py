"""Distillation: the loss, the optimizer, checkpoints and the training loop."""
