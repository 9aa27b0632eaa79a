"""Reads the sampling defaults that a checkpoint recommends in its generation_config.json."""

import logging
from pathlib import Path
from typing import Any

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.messages.identity import ModelIdentity
from tokenloom.storage.identity import folder_of
from tokenloom.storage.layout import GENERATION_CONFIG
from tokenloom.storage.reading import read_json
from tokenloom.text.params import SamplingParams

logger = logging.getLogger("tokenloom")

AUTO = "auto"
FIELDS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


def sampling_defaults(model: ModelIdentity | None, source: str | None) -> dict[str, Any]:
    """Returns the fields of SamplingParams that `--generation-config` gives: "auto", a folder, a file or None.

    With None there are none, and the log says so if the checkpoint has some.
    """
    if source not in (None, AUTO):
        path = Path(source).expanduser()
        return _checked(path / GENERATION_CONFIG if path.is_dir() else path)
    if model is None or model.gguf or not (path := folder_of(model) / GENERATION_CONFIG).is_file():
        if source:
            logger.warning("--generation-config: the model has no %s", GENERATION_CONFIG)
        return {}
    if source:
        return _checked(path)
    if unused := _read(path):
        listed = ", ".join(f"{name}={value!r:.20}" for name, value in unused.items())
        logger.info("The checkpoint's sampling defaults (%s) go unused; --generation-config applies them", listed)
    return {}


def _read(path: Path) -> dict[str, Any]:
    """Returns the file's defaults as fields of SamplingParams. `do_sample` becomes a temperature."""
    config = read_json(path)
    defaults = {name: config[name] for name in FIELDS if config.get(name) is not None}
    if config.get("do_sample") is False:
        return {name: x for name, x in defaults.items() if name == "repetition_penalty"} | {"temperature": 0}
    return {"temperature": 1.0} | defaults if config.get("do_sample") else defaults


def _checked(path: Path) -> dict[str, Any]:
    try:
        SamplingParams(**(defaults := _read(path)))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"--generation-config: {path}: {error}") from None
    return defaults
