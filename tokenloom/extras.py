"""Tells whether an optional part of the install is there, and gives the command that adds it."""

from importlib.util import find_spec

from tokenloom.api.errors import TokenloomError

# The modules that show each of these extras of pyproject.toml to be installed.
MODULES = {
    "dynamo": ["dynamo", "prometheus_client"],
    "gguf": ["gguf"],
    "http": ["httptools", "prometheus_client", "starlette", "uvicorn"],
    "sentencepiece": ["google.protobuf", "sentencepiece"],
    "serve": ["httptools", "prometheus_client", "starlette", "uvicorn", "google.protobuf", "grpc", "tritonclient"],
}


def has_extra(extra: str) -> bool:
    """Whether an extra is installed. It only looks for the modules, since importing them may take seconds."""
    try:
        return all(map(find_spec, MODULES[extra]))
    except ModuleNotFoundError:  # of a module's parent
        return False


def how_to_install(extra: str, needed_by: str) -> str:
    return f'{needed_by} needs the extra "{extra}": pip install "tokenloom[{extra}]"'


def require_extra(extra: str, needed_by: str, error: type[TokenloomError] = TokenloomError) -> None:
    """Raises unless an extra is installed. `needed_by` begins the message, as in "A GGUF file"."""
    if not has_extra(extra):
        raise error(how_to_install(extra, needed_by)) from None
