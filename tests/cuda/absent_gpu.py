"""The real worker on a GPU that is not there: its tensors are on the meta device, and no kernel is ever run."""

import copy
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenloom.models.checkpoint import Checkpoint
from tokenloom.workers.startup.rank_device import RankDevice

from gpu_shapes import SHAPES, stand_ins
from helpers import Engine, prompt_of, request

META = torch.device("meta")


class AbsentDevice(RankDevice):
    is_gpu = True
    free = 60 * 10**9

    def free_memory(self):
        return self.free

    def gpu_memory_held(self):
        return 17 * 10**9


class TorchLaunches(TorchDispatchMode):
    """Notes the tensors given to each of torch's operations that would be a kernel on a GPU."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.name():
            self.seen.append([x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)])
        return operation(*args, **kwargs or {})


@contextmanager
def on_absent_device():
    """Puts the engines that are made inside on the absent GPU. Yields the list of read-backs, which give zeros."""
    read_backs = []

    def download(*on_device):
        read_backs.append(on_device)
        return lambda: [torch.zeros_like(each, device="cpu") for each in on_device]

    def scaled_mm(*args, out, real=torch._scaled_mm, **kwargs):
        """The meta device has this product only without `out`. It checks the operands as a GPU would."""
        assert real(*args, **kwargs).shape == out.shape

    with (
        patch("torch._scaled_mm", scaled_mm),
        patch(
            "tokenloom.workers.startup.loading.open_rank_device",
            lambda *_: AbsentDevice(META, "cuda", 1, 1, True, True),
        ),
        patch("tokenloom.sampling.sampler.download", download),
        patch("tokenloom.workers.step_in_flight.download", download),
    ):
        yield read_backs


@contextmanager
def absent_gpu(shape, num_layers=None):
    """Yields a maker of engines of a real model's shape, which need no checkpoint, and the list of read-backs."""
    config = copy.deepcopy(SHAPES[shape])
    config.num_hidden_layers = num_layers or config.num_hidden_layers
    if hasattr(config, "layer_types"):  # the layers around the first that attends
        config.layer_types = config.layer_types[max(0, 4 - config.num_hidden_layers) :][: config.num_hidden_layers]
    tensors = stand_ins(config)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Checkpoint, "tensors", {name: (None, x) for name, x in tensors.items()}),
        patch.object(Checkpoint, "read", lambda _, name, part: tensors[name][part]),
        on_absent_device() as read_backs,
    ):
        config.save_pretrained(folder)
        yield lambda **fields: Engine(folder, **fields), read_backs


def add_traffic(engine):
    """Adds requests that make steps of every size, with every option that lets steps overlap."""
    options = [
        {"top_k": 5, "repetition_penalty": 1.2, "min_tokens": 3, "end_id": 7},
        {"top_p": 0.9, "embedding_bias": [0.0] * engine.runner.limits.model.vocab_size, "top_log_probs": 2},
        {"bad_words": [[5]], "num_return_sequences": 2, "top_k": 3},
    ]
    engine.add(request(prompt_of(9000), 20, **options[0]))
    for i in range(200):
        engine.add(request(prompt_of(1 + i % 7, seed=i), 2 + i // 16, **options[i] if i < len(options) else {}))
