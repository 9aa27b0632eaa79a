"""Turns a Hugging Face checkpoint into a forward pass over the kernel interface.

A file in `families/` translates a config into a `ModelSpec`, in which each layer is a sequence of `blocks/`. A `Shard`
says which part of that a rank holds, a `WeightLoader` reads the part from the `checkpoint/`, and a `Stack` runs it.
A model that has no family runs through `transformers_impl/`.
"""
