"""Other weights for a tiny model, as a trainer would have them after some steps."""

import copy

import torch

from tiny_models import tiny_model


def retrained(model=None, seed=1):
    """Returns a copy of a model, by default the tiny Llama, in which every float tensor has changed."""
    model, generator = copy.deepcopy(model or tiny_model()), torch.Generator().manual_seed(seed)
    for tensor in {each.data_ptr(): each for each in model.state_dict().values()}.values():
        if tensor.is_floating_point():
            tensor += 0.05 * torch.randn(tensor.shape, generator=generator)
    return model


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return str(folder)
