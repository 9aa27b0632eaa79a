"""Decides what each step runs. Pure: no tensors, no I/O, and the time is an argument."""
