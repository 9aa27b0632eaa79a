"""The check at start: each CUDA kernel against its torch twin, and a replayed graph against an eager pass."""
