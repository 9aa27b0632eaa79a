"""Says on stderr whenever two threads of a process import at once. A test installs it as `sitecustomize`."""

import os
import sys
import threading

CLASH = "Two threads import at once:"
# The progress bar's. Neither has a module that imports the package above it, or anything else that we import.
HARMLESS = {"tqdm", "multiprocessing"}


def is_loaded(name):
    """Whether a module has run to its end, by the mark that Python's own import reads."""
    return name in sys.modules and not getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False)


def outermost_import(frame):
    """Returns the module with which a thread has begun to import, or None if it is not importing."""
    name = None
    while frame:
        # A thread that waited for a module may wake long after it has been loaded, and runs none of it.
        if frame.f_code.co_name == "_find_and_load" and not is_loaded(frame.f_locals["name"]):
            name = frame.f_locals["name"]
        frame = frame.f_back
    return None if name is None or name.partition(".")[0] in HARMLESS else name


class Watch:
    def __init__(self):
        self.said = set()

    def find_spec(self, *_):
        if threading.active_count() > 1:
            # Threads that have begun with the same module take turns, by its lock.
            names = frozenset(map(outermost_import, sys._current_frames().values())) - {None}
            if len(names) > 1 and names not in self.said:
                self.said.add(names)
                os.write(2, f"{CLASH} {sorted(names)}\n".encode())


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Watch())
