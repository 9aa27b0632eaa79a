"""Turns a text's last hidden states into one vector: `reading.py` finds out how, and `pooler.py` does it."""
