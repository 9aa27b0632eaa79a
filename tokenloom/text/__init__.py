"""Text in, text out: tokenizing, incremental decoding and stop strings over the executor."""
