"""Starts the ranks and keeps them running. It is the only part of the caller that imports from `workers`."""
