"""Makes Triton's interpreter, in this process, as reproducible as a GPU and quicker."""

import functools
from dataclasses import replace

import numpy as np
from triton.runtime import interpreter


def prepare_interpreter():
    _order_dots()
    _patch_once_a_launch()
    # It works out whether each integer sum overflows, for an assertion that it then drops.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _order_dots():
    """The interpreter multiplies with NumPy's BLAS, whose bits depend on a row's place in the tile. A GPU's do not."""

    def dot(_, a, b, total, *__):
        product = np.einsum("mk,kn->mn", *(np.ascontiguousarray(x.data, total.data.dtype) for x in (a, b)))
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot


def _patch_once_a_launch():
    """It swaps all of `triton.language` for its own at every call of a helper, though only a launch's end undoes it."""
    launch = interpreter.GridExecutor.__call__
    patch = interpreter._patch_lang = functools.cache(interpreter._patch_lang)

    def launch_afresh(*args, **kwargs):
        patch.cache_clear()
        return launch(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
