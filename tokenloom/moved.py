"""Lets old pickles load. A pickle names each class by its module, and some public classes have left theirs."""

import sys
from importlib import import_module

NEW_MODULES = {
    "tokenloom.api.inert": "tokenloom.api.compatibility",
    "tokenloom.bindings.text": "tokenloom.text",
    "tokenloom.bindings.text.generation": "tokenloom.text.generation",
    "tokenloom.bindings.text.llm": "tokenloom.text.llm",
    "tokenloom.bindings.text.params": "tokenloom.text.params",
    "tokenloom.bindings.text.result": "tokenloom.text.result",
}


def alias_moved_modules() -> None:
    sys.modules.update({old: import_module(new) for old, new in NEW_MODULES.items()})
