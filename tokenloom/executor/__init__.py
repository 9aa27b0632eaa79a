"""The executors, and the actors behind them: supervisor and delivery with the caller, the batcher in rank 0."""
