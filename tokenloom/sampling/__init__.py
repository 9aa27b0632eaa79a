"""Turns logits into tokens on rank 0: each row's settings, its history, and its guide."""
