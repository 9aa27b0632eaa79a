"""Every kernel in plain torch, on any device. The tuned kernels are tested against these, and fall back to them."""

from tokenloom.kernels.reference.backend import ACTIVATIONS, ReferenceKernels

__all__ = ["ACTIVATIONS", "ReferenceKernels"]
