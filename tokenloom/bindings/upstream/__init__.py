"""Makes `import tensorrt_llm` give Tokenloom, in this process only."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import tokenloom
from tokenloom.bindings import executor
from tokenloom.bindings.upstream import (
    llm,
    llm_options,
    llm_results,
    logger,
    profiler,
    runners,
    sampling_params,
    utils,
    word_lists,
)
from tokenloom.bindings.upstream.refusals import not_mirrored

ROOT = "tensorrt_llm"


def _names(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _mirrored_modules() -> dict[str, dict[str, Any]]:
    """Returns the names in each mirrored module, by its path within `tensorrt_llm`. A parent precedes its children."""
    version = {"__version__": executor.__version__}
    llmapi = _names(llm) | _names(llm_options) | _names(llm_results) | _names(sampling_params)
    runtime = _names(runners) | _names(word_lists)
    return {
        "": version | llmapi | _names(utils) | {"logger": logger.logger},
        "._tensorrt_engine": {"LLM": llm.LLM},
        "._utils": _names(utils),
        ".bindings": {},
        ".bindings.executor": version | _names(executor),
        ".bindings.executor.kv_cache": _names(executor.kv_cache),
        ".builder": {"BuildConfig": llm_options.BuildConfig, "get_engine_version": utils.get_engine_version},
        **dict.fromkeys([".executor", ".executor.request", ".executor.result"], llmapi),
        **dict.fromkeys([".llmapi", ".llmapi.llm", ".llmapi.llm_args"], llmapi),
        ".logger": _names(logger),
        ".lora_helper": {"LoraConfig": llm_options.LoraConfig},
        ".lora_manager": {"LoraConfig": llm_options.LoraConfig},
        ".models": {},
        ".models.qwen": {},
        ".models.qwen.utils": {"make_context": utils.make_context},
        ".profiler": _names(profiler),
        ".runtime": runtime,
        **dict.fromkeys([".runtime.generation", ".runtime.model_runner", ".runtime.model_runner_cpp"], runtime),
        ".sampling_params": _names(sampling_params),
        ".tools": {},
        ".tools.ppl": {"ppl": utils.ppl},
        ".version": version,
    }


def install_alias() -> None:
    """Registers our modules under TensorRT-LLM's names. An installed TensorRT-LLM is neither imported nor touched."""
    for path, names in _mirrored_modules().items():
        sys.modules[ROOT + path] = module = _package(ROOT + path, names)
        if path:
            parent, _, child = module.__name__.rpartition(".")
            vars(sys.modules[parent]).setdefault(child, module)  # `tensorrt_llm.logger` is the logger, not its module
    sys.meta_path.insert(0, _OtherModules)


def _package(name: str, names: dict[str, Any]) -> ModuleType:
    """Returns a package that has these names. `from package import other` then asks `_OtherModules` for the other."""

    def refuse(other: str) -> None:
        raise AttributeError(not_mirrored(f"{name}.{other}"))

    module, spec = ModuleType(name), ModuleSpec(name, None, is_package=True)
    vars(module).update(names, __path__=[], __file__=tokenloom.__file__, __spec__=spec, __getattr__=refuse)
    return module


class _OtherModules:
    """Refuses to import what is not mirrored, with a message that says where to look."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name.startswith(f"{ROOT}."):
            # It has no `name`, or else `from package import name` would swap its message for Python's own.
            raise ModuleNotFoundError(not_mirrored(name))
