"""Launched ranks that see other files than rank 0, as they would on other hosts, load its model or none."""

import shutil

import huggingface_hub
import pytest

from jobs import MPICH
from mock_hub import NAME, serving_hub
from test_launchers import script
from versions import change_a_byte, save_version

pytestmark = pytest.mark.slow

# The model's name leads each rank to a folder of its own.
OWN_FOLDERS = """
import platformdirs
os.environ.setdefault("TOKENLOOM_CACHE", platformdirs.user_cache_dir("tokenloom"))  # which keeps the compiled kernels
os.environ["HOME"] = sys.argv[1 + rank]
for is_first in True, False:
    try:
        with tl.Executor("~/model") as executor:
            say(rank, "loaded")
    except tl.ModelError as error:
        say(rank, str(error))
    if rank and is_first:
        os.replace(sys.argv[3], os.path.expanduser("~/model/model.safetensors"))
"""


def test_a_hosts_own_folder_must_be_a_copy_of_rank_0s(tmp_path):
    folder = save_version(tmp_path / "0/model", 0)
    copy = shutil.copytree(folder, tmp_path / "1/model") / "model.safetensors"
    change_a_byte(shutil.copy(copy, tmp_path / "other"))
    status, said, err = script(MPICH, 2, OWN_FOLDERS, tmp_path / "0", tmp_path / "1", tmp_path / "other")
    differs = f"{copy} differs from the file of that name on rank 0's host (on rank 1)"
    assert (status, said) == (0, [[0, differs], [0, "loaded"], [1, differs], [1, "loaded"]]), err


OWN_CACHES = """
os.environ["HF_HUB_CACHE"] = sys.argv[2 + rank]
with tl.Executor(sys.argv[1]) as executor:
    say(executor.model_info.commit)
"""


def test_a_host_with_a_newer_commit_in_its_cache_loads_rank_0s(tmp_path, monkeypatch):
    caches, commits = [tmp_path / "0", tmp_path / "1"], []
    with serving_hub(caches[0], monkeypatch) as hub:
        for version, cache in enumerate(caches):
            commits.append(hub.commit(save_version(tmp_path / "model", version)))
            huggingface_hub.snapshot_download(NAME, cache_dir=cache)
        status, said, err = script(MPICH, 2, OWN_CACHES, NAME, *caches)
    assert (status, said) == (0, [[commits[0]]] * 2), err
    assert list(caches[1].glob(f"*/snapshots/{commits[0]}/model.safetensors"))
