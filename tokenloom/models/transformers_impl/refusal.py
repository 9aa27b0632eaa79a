"""The error for a model that cannot run through transformers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tokenloom.api.errors import ModelError, TokenloomError, summary_of


class Refusal(Exception):
    """Says why a model cannot run, in a clause that follows "because"."""


@contextmanager
def naming_the_model(name: str, model_type: object) -> Iterator[None]:
    """Turns a `Refusal`, or an error in transformers' code, into a ModelError that names the model and its type."""
    try:
        yield
    except (TokenloomError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, Refusal) else f"its code raised {summary_of(error)}"
        message = f"{name} has model_type={model_type!r}, which cannot run through transformers, because {reason}"
        raise ModelError(message) from error
