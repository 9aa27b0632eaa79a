"""Who holds which KV block, and which blocks can be reused. Integers only: the ranks own the tensors."""
