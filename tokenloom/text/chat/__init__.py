"""The chat layer, which `LLM.chat`, batch files and every protocol share.

`prompt.py` turns a `Chat` into token ids and a guide, and `reader.py` turns the reply back into content, reasoning and
calls. What differs between models is described in `formats.py`.
"""
