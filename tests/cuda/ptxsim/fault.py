"""The simulator's one error."""


class Fault(Exception):
    """A kernel did what a GPU would refuse or get wrong, or what the simulator cannot follow."""
