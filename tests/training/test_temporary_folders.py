"""The temporary folders of updated weights and of adapters go with their owners, however those end."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tokenloom as tl
from tokenloom.executor.lora_registry import LoraRegistry
from tokenloom.executor.updates import WeightUpdate
from tokenloom.storage import temporary
from tokenloom.storage.temporary import TemporaryFolder

from helpers import DEADLINE_S

KILLED_OWNER = """
import os, signal, sys
import tokenloom as tl
from tokenloom.executor.lora_registry import LoraRegistry
from tokenloom.executor.updates import WeightUpdate

kept = WeightUpdate(sys.argv[1]), LoraRegistry(2**20).register(tl.LoraConfig(1, [[1.0]], [[1, 0, 1]]))
if os.fork() == 0:
    sys.exit()  # which must remove nothing of its parent's
os.wait()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def tmpdir_path(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def as_a_new_process():
    temporary._remove_abandoned.cache_clear()
    return TemporaryFolder("weights")


def test_the_next_process_removes_what_a_killed_one_has_left_and_nothing_else(tiny, tmpdir_path, tmp_path, monkeypatch):
    living = TemporaryFolder("weights")
    owner = subprocess.run([sys.executable, "-c", KILLED_OWNER, tiny], timeout=DEADLINE_S)
    left = set(tmpdir_path.iterdir()) - {living.path}
    assert owner.returncode == -signal.SIGKILL
    assert sorted(each.name.split("-")[1] for each in left if any(each.iterdir())) == ["adapter", "weights"]

    with monkeypatch.context() as on_another_host:
        on_another_host.setattr(temporary, "BOOT_ID", tmp_path / "boot_id")
        temporary.BOOT_ID.write_text("another")
        as_a_new_process().close()
    assert set(tmpdir_path.iterdir()) == {living.path, *left}

    (unlocked := tmpdir_path / "tokenloom-weights-new").mkdir()
    (link := tmpdir_path / f"tokenloom-link{living.path.suffix}").symlink_to(unlocked)
    as_a_new_process().close()
    assert set(tmpdir_path.iterdir()) == {living.path, unlocked, link}


def test_a_folder_that_cannot_be_locked_is_left_to_its_owner(tmpdir_path, monkeypatch):
    def refuse(*_):
        raise OSError("No locks available")

    with monkeypatch.context() as patch:
        patch.setattr("fcntl.flock", refuse)
        folder = TemporaryFolder("weights")
    as_a_new_process().close()
    assert list(tmpdir_path.iterdir()) == [folder.path]
    del folder
    assert list(tmpdir_path.iterdir()) == []


def test_an_adapters_file_goes_when_nothing_holds_it(tmpdir_path):
    adapter = LoraRegistry(2**20).register(tl.LoraConfig(1, np.ones((1, 96)), np.array([[1, 0, 1]])))
    assert Path(adapter.file.path).is_relative_to(tmpdir_path) and np.load(adapter.file.path).shape == (1, 96)
    del adapter
    assert list(tmpdir_path.iterdir()) == []


def test_a_missing_tmpdir_is_named(tiny, tmpdir_path):
    tmpdir_path.rmdir()
    with pytest.raises(tl.ModelError, match=f"in {tmpdir_path}, which TMPDIR sets"):
        WeightUpdate(tiny)
