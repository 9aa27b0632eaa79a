"""The entry point that installed `tokenloom` scripts name. The command itself is in `tokenloom.cli`."""

from tokenloom.cli import main

__all__ = ["main"]
