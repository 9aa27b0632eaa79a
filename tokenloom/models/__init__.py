"""From a Hugging Face checkpoint to a forward pass over the kernel interface."""
