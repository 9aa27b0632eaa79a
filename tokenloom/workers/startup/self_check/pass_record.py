"""Remembers on disk which checks have passed. A file that is missing, damaged or unwritable only costs a check."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import torch

import tokenloom.kernels
from tokenloom.storage.disk_cache import cache_folder, read_entry, write_entry
from tokenloom.workers.startup.self_check.harness import Harness, Trial


class PassRecord:
    """The file that says a check has passed. It lists all that the outcome depends on, and must match exactly."""

    def __init__(self, harness: Harness, trials: list[Trial]) -> None:
        facts = [
            *describe_machine(harness.device),
            harness.kernels.dtype,
            f"cache: {harness.kernels.kv_dtype}",
            f"invariant: {harness.is_invariant}",
            f"FP8 activations: {harness.rounds_to_fp8}",
            *trials,
        ]
        self._content = "".join(f"{fact}\n" for fact in facts).encode()
        kernels = Path(tokenloom.kernels.__file__).parent
        sources = [*kernels.rglob("*.py"), *Path(__file__).parent.glob("*.py")]
        self._path = cache_folder("self-checks", sources) / hashlib.sha256(self._content).hexdigest()

    def exists(self) -> bool:
        return read_entry(self._path) == self._content

    def write(self) -> None:
        write_entry(self._path, self._content)


def describe_machine(device: torch.device) -> list[str]:
    """Returns the facts about hardware and software whose change calls for a new check."""
    import triton

    from tokenloom.kernels.cuda.target import target

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return [name, str(target()), *_driver_versions(), f"torch {torch.__version__}", f"Triton {triton.__version__}"]


def _driver_versions() -> list[str]:
    """Returns what identifies the NVIDIA driver, which torch does not report.

    The library's path has the version in it. The kernel module's version is added unless a container hides it.
    """
    versions = []
    with suppress(OSError):
        versions += sorted(set(re.findall(r"\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text(errors="replace"))))
    with suppress(OSError):
        versions += Path("/proc/driver/nvidia/version").read_text().splitlines()[:1]
    return versions
