"""Gives `tokenloom check` transformers' model of a GGUF file, with the weights as the gguf package reads them."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers

from tokenloom.storage.gguf.model import open_model


def load_reference(first: Path, dtype: str, **options: Any) -> torch.nn.Module:
    """Returns the model of a file. transformers' own reader would leave out settings, such as RoPE's scaling."""
    fields, tensors = open_model(first)
    config, weights = transformers.AutoConfig.for_model(**fields), {}
    for name, stored in tensors.items():
        floats = gguf.dequantize(np.frombuffer(stored.read(), np.uint8), stored.type) - stored.added
        weights[name] = torch.from_numpy(floats).view(stored.shape).to(getattr(torch, dtype))
    kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model: torch.nn.Module = kind.from_pretrained(None, config=config, state_dict=weights, dtype=dtype, **options)
    return model
