"""LoRA adapters: their data, the two forms that they come in, and their place beside the weights."""
