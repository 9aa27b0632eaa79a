"""Presents a GGUF file as a Hugging Face model: its config, its tensors by their usual names, and its tokenizer.

Only `naming` is quick to import. The other modules import the gguf package, and so are imported on first use.
"""
