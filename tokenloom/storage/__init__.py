"""Finds a model's files, tells whether they have changed, and keeps the disk cache. Caller and ranks both use it."""
