"""The text layer, which puts tokenizing, incremental decoding and stop strings on top of the executor."""
