"""Presents a GGUF file as a Hugging Face model: its config, its tensors by their usual names, and its tokenizer.

Only `naming` is quick to import. The other modules import the gguf package, which is an extra. So they are
imported on first use, after `require_gguf`.
"""

from tokenloom.api.errors import ModelError
from tokenloom.extras import require_extra


def require_gguf() -> None:
    """Raises ModelError, with the command that installs it, if the gguf package is missing."""
    require_extra("gguf", "A GGUF file", ModelError)
