"""Reads a rank's part of a checkpoint's tensors, and checks each against the shape that the config implies."""

from collections.abc import Iterable
from functools import reduce
from math import prod

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.formats import FLOAT_FORMATS, StoredMatrix, WeightFormat
from tokenloom.models.checkpoint.checkpoint import DTYPES, Checkpoint
from tokenloom.models.checkpoint.runs import Encoding, Run, bytes_per_weight
from tokenloom.models.spec import ModelSpec, StackNames
from tokenloom.models.split import Axis


def stored_dtype(checkpoint: Checkpoint, spec: ModelSpec) -> torch.dtype:
    """Returns the narrowest type that holds those of the model's matrices that are stored as floats.

    Routers do not count, since some are kept in float32 beside 16-bit experts. Nor do a shared expert's gate of one
    row, a convolution's taps, or scales. If all matrices are quantised, it is bfloat16, whose range suits any model's
    activations.
    """
    routers = set(map(Reader(checkpoint, spec.names).find, spec.routers))
    quantized = {name.rpartition(".")[0] for name in checkpoint.encoded}
    matrices = [
        tensor
        for name, (_, tensor) in checkpoint.tensors.items()
        if tensor.ndim in (2, 3) and tensor.shape[-2] > 1
        if not (name in routers or spec.names.is_unread(name) or name.rpartition(".")[0] in quantized)
    ]
    return torch.bfloat16 if quantized and not matrices else dtype_holding(matrices)


def loaded_bytes(checkpoint: Checkpoint, spec: ModelSpec, format: WeightFormat | None) -> int:
    """Estimates the memory that the model's matrices take, with floats in `format` or else in their stored type."""
    total = spec.num_matrix_weights
    of_floats = bytes_per_weight(format or FLOAT_FORMATS[stored_dtype(checkpoint, spec)])
    encoded = [tensor for name, tensor in checkpoint.encoded.items() if not spec.names.is_unread(name)]
    if not encoded or (format and format.is_quantized):
        return int(total * of_floats)
    examples = {tensor.format: tensor for tensor in encoded}
    sizes = {key: bytes_per_weight(x.read(range(1), 0 if len(x.shape) == 3 else None)) for key, x in examples.items()}
    count, num_bytes = sum(prod(x.shape) for x in encoded), sum(prod(x.shape) * sizes[x.format] for x in encoded)
    held = min(count, total)  # some may never be read, such as a layer for drafts
    return int(num_bytes * held / count + (total - held) * of_floats)


def dtype_holding(tensors: Iterable[Tensor]) -> torch.dtype:
    """Returns the narrowest type that holds all of these tensors that are floats."""
    return common_dtype(tensor.dtype for tensor in tensors if tensor.dtype in DTYPES)


def common_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Returns the narrowest type that holds all of these, or float32 if there are none."""
    return reduce(torch.promote_types, set(dtypes) or {torch.float32})


class Reader:
    """Finds tensors by the names that a family gives their modules. `MatrixReader` puts matrices together from them."""

    def __init__(self, checkpoint: Checkpoint, names: StackNames) -> None:
        self._checkpoint, self._names = checkpoint, names

    def find(self, module: str, parameter: str = "weight") -> str | None:
        """Returns the name under which a parameter is stored, trying all its spellings and prefixes, or None."""
        names = [f"{each}.{parameter}" for each in (module, *self._names.aliases.get(module, ()))]
        names += [names[0].replace(*renaming) for renaming in self._names.renamings]
        keys = (prefix + name for name in names for prefix in self._names.prefixes)
        return next((key for key in keys if key in self._checkpoint.encoded or key in self._checkpoint.tensors), None)

    def read(self, module: str, *axes: Axis, parameter: str = "weight") -> Tensor:
        """Returns the held runs of a parameter as floats. A quantised matrix is widened."""
        if len(axes) == 2 and self.find(module, parameter) in self._checkpoint.encoded:
            return self.run(module, axes[0], axes[1], parameter).floats()[:]
        return self._checkpoint.read(self._checked(module, parameter, axes), tuple(_slice(held) for _, held in axes))

    def run(
        self,
        module: str,
        outputs: Axis,
        inputs: Axis,
        parameter: str = "weight",
        expert: Axis | None = None,
        is_transposed: bool = False,
    ) -> Run:
        """Returns the held part of a matrix, or of one expert's in a fused parameter, to be read on demand.

        With `is_transposed`, floats are stored as [inputs, outputs].
        """
        checkpoint, leading = self._checkpoint, [expert] if expert else []
        is_transposed &= self.find(module, parameter) not in checkpoint.encoded
        key = self._checked(module, parameter, leading + ([inputs, outputs] if is_transposed else [outputs, inputs]))
        shape = len(outputs.held), len(inputs.held)

        def read_encoded(rows: slice) -> StoredMatrix:
            stored = checkpoint.encoded[key].read(outputs.held[rows], expert.held.start if expert else None)
            return stored.cut(slice(None), _slice(inputs.held))

        def read_floats(rows: slice) -> StoredMatrix:
            runs = [inputs.held, outputs.held[rows]] if is_transposed else [outputs.held[rows], inputs.held]
            tensor = checkpoint.read(key, tuple(map(_slice, [axis.held for axis in leading] + runs)))
            tensor = tensor[0] if expert else tensor
            return StoredMatrix.from_floats(tensor.T if is_transposed else tensor)

        if key in checkpoint.encoded:
            return Run(shape, torch.float32, Encoding.of(read_encoded(slice(1))), read_encoded)
        return Run(shape, checkpoint.tensors[key][1].dtype, None, read_floats)

    def _checked(self, module: str, parameter: str, axes: Iterable[Axis]) -> str:
        """Returns a parameter's stored name. Every weight is checked here, because the kernels trust its shape."""
        checkpoint, model, shape = self._checkpoint, self._checkpoint.name, [size for size, _ in axes]
        if (key := self.find(module, parameter)) is None:
            raise ModelError(f"{model} has no tensor {module}.{parameter}")
        stored = checkpoint.encoded.get(key) or checkpoint.tensors[key][1]
        if list(stored.shape) != shape:
            raise ModelError(f"{key} in {model} has the shape {list(stored.shape)}; its config implies {shape}")
        if isinstance(stored, Tensor) and stored.dtype not in DTYPES:
            raise ModelError(f"{key} in {model} is {stored.dtype}; weights must be float32, float16 or bfloat16")
        checkpoint.used.add(key)
        return key


def _slice(held: range) -> slice:
    return slice(held.start, held.stop)
