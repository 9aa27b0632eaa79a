"""Makes `import tensorrt_llm` give Tokenloom, in this process only."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import tokenloom
from tokenloom.bindings import executor

MIRRORED_VERSION = "1.2.0"


def install_alias() -> None:
    """Registers our modules under TensorRT-LLM's names.

    Only `sys.modules` changes, so an installed TensorRT-LLM is neither imported nor touched.
    """
    text_layer = {"LLM": tokenloom.LLM, "SamplingParams": tokenloom.SamplingParams}
    bindings = _package("tensorrt_llm.bindings", executor=executor)
    top = _package("tensorrt_llm", bindings=bindings, __version__=MIRRORED_VERSION, **text_layer)
    sys.modules.update({module.__name__: module for module in (top, bindings)})
    sys.modules["tensorrt_llm.bindings.executor"] = executor
    sys.modules["tensorrt_llm.bindings.executor.kv_cache"] = executor.kv_cache


def _package(name: str, **attributes: Any) -> ModuleType:
    """Returns a package that has these attributes.

    Its search path is empty, so a submodule that we do not mirror fails to import and is never found elsewhere.
    """
    module = ModuleType(name)
    spec = ModuleSpec(name, None, is_package=True)
    vars(module).update(attributes, __path__=[], __file__=tokenloom.__file__, __spec__=spec)
    return module
