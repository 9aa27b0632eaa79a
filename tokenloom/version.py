"""The version of this release. It has a module of its own, so that any folder can import it."""

__version__ = "0.2.0"
