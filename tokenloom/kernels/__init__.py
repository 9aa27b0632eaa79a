"""The arithmetic of a model step: one interface, a plain torch twin, and back ends for CPUs and GPUs."""
