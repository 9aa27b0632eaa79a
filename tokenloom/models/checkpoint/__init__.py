"""Finds a checkpoint's files and reads tensors from them."""

from tokenloom.models.checkpoint.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
