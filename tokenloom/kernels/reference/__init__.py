"""Every kernel in plain torch, on any device: the twins of the tuned kernels, and what runs where those cannot."""

from tokenloom.kernels.reference.backend import ACTIVATIONS, ReferenceKernels

__all__ = ["ACTIVATIONS", "ReferenceKernels"]
