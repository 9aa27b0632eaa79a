"""Runs a causal language model through transformers' own modelling code, with our attention and our linear layers.

A step's sequences are packed into one row of tokens. That is right only if tokens meet nowhere but in attention, and if
attention is of a kind that the kernels have. `architecture.py` refuses what a config shows to be otherwise, `probe.py`
what the running code shows, and `comparison.py` whatever is left that changes a result.

Importing any of these files takes seconds, since they import transformers.
"""
