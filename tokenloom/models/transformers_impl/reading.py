"""Has transformers build a model from a checkpoint's tensors, and refuses a checkpoint that does not match it."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging as transformers_logging

from tokenloom.models.checkpoint.checkpoint import DTYPES, Checkpoint
from tokenloom.models.checkpoint.reader import dtype_holding
from tokenloom.models.transformers_impl.architecture import PLAIN, Architecture
from tokenloom.models.transformers_impl.refusal import Refusal
from tokenloom.models.transformers_impl.weights import is_matrix, is_router

DRAFT_HEAD = re.compile(r"mtp|nextn")
NEVER_RUN = re.compile(r"\.masked_bias$|\bpooler\.")  # a constant that older versions saved, and BERT's classifier
OF_AN_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(.*)")
LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\.")


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Returns the narrowest type that holds the checkpoint's matrices. Routers, which may be wider, do not count."""
    return dtype_holding(x for name, (_, x) in checkpoint.tensors.items() if x.ndim in (2, 3) and not is_router(name))


def read_model(checkpoint: Checkpoint, architecture: Architecture) -> Any:
    """Returns transformers' model in float32, but for its matrices, which stay views of the mapped files.

    transformers gets the tensors and not the folder, so it reads no file that is not part of the model's identity.
    """
    tensors = {name: checkpoint.read(name, ()) for name in checkpoint.tensors}
    _check_experts(tensors)
    with _quietly(), _keeping_matrices_in(stored_dtype(checkpoint), tensors.values()):
        model, report = architecture.model_class.from_pretrained(
            None,
            config=architecture.config,
            state_dict=tensors,
            dtype=torch.float32,
            use_kernels=False,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
            **PLAIN,
        )
    _check_report(report, architecture.config.get_text_config())
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and name.endswith(("weight", "proj")) and tensor.dtype not in DTYPES:
            raise Refusal(f"{name} is {tensor.dtype}, and weights must be float32, float16 or bfloat16")
    return model.requires_grad_(False)


def _check_experts(tensors: dict[str, Tensor]) -> None:
    """Refuses experts with a gap in one of their tensors, which transformers would fail to join without naming it."""
    numbers, parts = defaultdict[str, set[int]](set), defaultdict[str, set[str]](set)
    for match in filter(None, map(OF_AN_EXPERT.fullmatch, tensors)):
        numbers[match[1]].add(int(match[2]))
        parts[match[1]].add(match[3])
    expected = (f"{each}.{number}.{part}" for each in numbers for number in numbers[each] for part in parts[each])
    if missing := [name for name in expected if name not in tensors]:
        raise Refusal(f"it has no tensor {min(missing)}")


def _check_report(report: dict[str, Any], text_config: Any) -> None:
    """Refuses a checkpoint for which transformers has made up a weight, or has left out one that may matter."""
    if mismatched := report["mismatched_keys"]:
        name, stored, implied = min(mismatched)
        raise Refusal(f"{name} has the shape {list(stored)}, and its config implies {list(implied)}")
    if missing := report["missing_keys"]:
        raise Refusal(f"it has no tensor {min(missing)}")
    unexpected = (name for name in report["unexpected_keys"] if not NEVER_RUN.search(name))
    if unused := [name for name in unexpected if not _is_of_draft_head(name, text_config)]:
        raise Refusal(f"it has the tensor {min(unused)}, for which the model has no place")


def _is_of_draft_head(name: str, text_config: Any) -> bool:
    """Whether a tensor serves multi-token prediction, which has a name of its own or follows the last layer."""
    layer = LAYER_NUMBER.search(name) if getattr(text_config, "num_nextn_predict_layers", 0) else None
    return bool(DRAFT_HEAD.search(name) or (layer and int(layer[1]) >= text_config.num_hidden_layers))


@contextmanager
def _keeping_matrices_in(dtype: torch.dtype, tensors: Iterable[Tensor]) -> Iterator[None]:
    """Gives this type to the matrices of the model that this thread builds, unless one so shaped is stored wider.

    transformers loads a parameter in the type that the empty model has for it, and copies it only to change its type.
    """
    wider, thread = {tensor.shape for tensor in tensors if tensor.dtype != dtype}, threading.get_ident()

    def narrow(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        is_ours = threading.get_ident() == thread and parameter.is_meta
        if is_ours and is_matrix(module, name, parameter) and parameter.shape not in wider:
            parameter.data = parameter.data.to(dtype)

    with nn.modules.module.register_module_parameter_registration_hook(narrow):
        yield


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides transformers' progress bar and its report of the tensors, since the caller gets ours."""
    verbosity, had_bar = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bar:
            transformers_logging.enable_progress_bar()
