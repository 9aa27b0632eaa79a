"""Holds all that runs in the caller's process: the executors, and the delivery and supervisor actors behind them."""
