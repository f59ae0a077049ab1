"""Hidden states and teacher logits from a serving engine in its capture mode."""
