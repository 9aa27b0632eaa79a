"""A folder's model is fixed at the start: every later reader gets the same bytes, or an error that names the file."""

import os
import shutil
import signal
import threading

import psutil
import pytest

import tokenloom as tl
from tokenloom.api.errors import FilesChangedError
from tokenloom.executor.launch.model_keeper import ModelKeeper
from tokenloom.messages.commands import Setup
from tokenloom.messages.limits import Limits
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.storage import fingerprints, identity
from tokenloom.storage.identity import find_again
from tokenloom.text.tokenizer import Tokenizer

from helpers import ENDLESS, Engine, request, responses_of, run, spread, wait_until
from toys import EOS
from versions import PROMPT, change_a_byte, guided, save_version, stream_across_a_kill, version_of

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [save_version(tmp_path_factory.mktemp("version"), number) for number in range(2)]


@pytest.fixture
def folder(versions, tmp_path):
    return shutil.copytree(versions[0], tmp_path / "model")


def pin(folder):
    return identity.pin(str(folder), None, print)


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_restart_survives_a_touch_and_fails_all_requests_at_once_on_other_weights(folder, versions, tp_size):
    def touch():
        for path in folder.iterdir():
            os.utime(path, (1, 1))
        shutil.copy(versions[0] / WEIGHTS, folder)
        (folder / "README.md").write_text("New")

    with tl.Executor(folder, spread(tp_size, 1, max_restarts=10)) as executor:
        assert executor.model_info.commit is None
        assert stream_across_a_kill(executor) == stream_across_a_kill(executor, touch)
        other = executor.enqueue_request(request(PROMPT, ENDLESS))
        error = stream_across_a_kill(executor, lambda: shutil.copy(versions[1] / WEIGHTS, folder))
        assert f"files have changed since the executor started: {folder / WEIGHTS} has changed" in error
        assert responses_of(executor, other)[-1].error_msg == error
        assert executor._core.num_restarts == 2 and not executor.can_enqueue_requests()


@pytest.mark.parametrize(
    "name", [WEIGHTS, "config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_other_bytes_of_the_same_size_and_time_are_found_and_so_is_a_removal(folder, name):
    pinned = pin(folder)
    change_a_byte(folder / name)
    with pytest.raises(FilesChangedError, match=f"{name} has changed"):
        find_again(pinned)
    (folder / name).unlink()
    with pytest.raises(FilesChangedError, match=f"{name} has been removed"):
        find_again(pinned)


def test_only_the_files_that_are_read_count(tmp_path):
    folder = save_version(tmp_path, 0, max_shard_size="100KB")
    needed = {path.name for path in folder.iterdir()}
    for name in "README.md", "train.log", "optimizer.pt", "pytorch_model.bin", "consolidated.safetensors":
        (folder / name).write_text("Anything")
    assert {file.name for file in pin(folder).files} == needed


def test_a_restart_ignores_files_that_have_been_added(tmp_path, versions):
    (save_version(tmp_path, 0, max_shard_size="100KB") / "generation_config.json").unlink()
    pinned = pin(tmp_path)
    shutil.copy(versions[1] / WEIGHTS, tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 1}')
    checkpoint = Checkpoint(find_again(pinned))
    assert WEIGHTS not in {path.name for path, _ in checkpoint.tensors.values()} and checkpoint.eos_token_ids != [1]


def test_weights_that_change_during_the_load_fail_it_even_if_they_change_back(folder, monkeypatch):
    def read(*arguments, real=Checkpoint.read):
        monkeypatch.undo()
        change_a_byte(folder / WEIGHTS)
        tensor = real(*arguments).clone()
        change_a_byte(folder / WEIGHTS)
        return tensor

    monkeypatch.setattr(Checkpoint, "read", read)
    with pytest.raises(tl.ModelError, match=f"{WEIGHTS} has changed while it was being read"):
        Engine(folder)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_running_model_does_not_see_its_files_overwritten(folder, kernels):
    engine = Engine(folder, kernels=kernels, kv_cache_config=tl.KvCacheConfig(enable_block_reuse=False))
    before = engine.run(request(PROMPT))
    assert str(folder / WEIGHTS) not in [mapping.path for mapping in psutil.Process().memory_maps()]
    with (folder / WEIGHTS).open("r+b") as file:
        file.write(bytes((folder / WEIGHTS).stat().st_size))
    assert engine.run(request(PROMPT)) == before


@pytest.fixture
def files_read(monkeypatch, tmp_path):
    """Makes the tiny weights count as large. Returns a list that gets each file whose checksum is taken, and where."""
    read = []

    def checksum(path, stop, real=fingerprints._checksum):
        read.append((path.name, threading.current_thread().name))
        return real(path, stop)

    monkeypatch.setattr(fingerprints, "_checksum", checksum)
    monkeypatch.setattr(fingerprints, "CHECKSUMS", tmp_path / "checksums")
    monkeypatch.setattr(fingerprints, "MIN_CACHED_BYTES", 50_000)
    monkeypatch.setattr(identity, "MAX_BYTES_READ_AT_ONCE", 50_000)
    return read


def test_large_files_are_read_for_their_checksums_in_the_background_and_only_once(folder, files_read):
    for _ in range(2):
        keeper = ModelKeeper(Setup(str(folder), tl.ExecutorConfig()), can_restart=True)
        keeper.note_loaded(Limits(tl.ModelInfo(8, 8, []), 1, 1, 1, 1, identity=pin(folder), folder=str(folder)))
        wait_until(lambda keeper=keeper: all(file.checksum for file in keeper.identity_with(None).files))
        find_again(keeper.identity_with(None))
    assert [thread for name, thread in files_read if name == WEIGHTS] == ["tokenloom-checksums"]

    shutil.rmtree(fingerprints.CHECKSUMS)
    os.utime(folder / WEIGHTS, (1, 1))
    find_again(keeper.identity_with(None))
    change_a_byte(folder / WEIGHTS)
    with pytest.raises(FilesChangedError, match=f"{WEIGHTS} has changed"):
        find_again(keeper.identity_with(None))


def test_a_draft_models_large_files_get_their_checksums_too(folder, files_read, tmp_path):
    limits = Engine(folder, draft_model=shutil.copytree(folder, tmp_path / "draft")).runner.limits
    assert not all(file.checksum for file in limits.identity.draft.files)
    (keeper := ModelKeeper(Setup(str(folder), tl.ExecutorConfig()), can_restart=True)).note_loaded(limits)
    wait_until(lambda: all(file.checksum for file in keeper.identity_with(None).draft.files))


def test_a_large_file_that_is_written_before_it_has_a_checksum_is_not_trusted(folder, files_read):
    pinned = pin(folder)
    change_a_byte(folder / WEIGHTS)
    with pytest.raises(FilesChangedError, match=f"{WEIGHTS} has been written or touched before its checksum"):
        find_again(pinned)


def test_a_tokenizer_that_is_loaded_later_is_the_models_own_or_an_error(folder, versions):
    pinned = pin(folder)
    shutil.copy(versions[0] / "tokenizer.json", folder)
    change_a_byte(folder / WEIGHTS)
    assert version_of(Tokenizer.load(pinned)) == 0
    (folder / "added_tokens.json").write_text("{}")
    with pytest.raises(tl.ModelError, match=r"added_tokens\.json has been added"):
        Tokenizer.load(pinned)
    (folder / "added_tokens.json").unlink()
    shutil.copy(versions[1] / "chat_template.jinja", folder)
    with pytest.raises(tl.ModelError, match=r"chat_template\.jinja has changed"):
        Tokenizer.load(pinned)


def test_guides_refuse_a_tokenizer_that_has_changed_since_the_start(folder, versions):
    engine = Engine(folder)
    shutil.copy(versions[1] / "tokenizer.json", folder)
    with pytest.raises(tl.RequestError, match=r"tokenizer\.json has changed"):
        engine.run(guided())


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
def test_after_an_update_guides_need_the_starting_folder_no_more(folder, versions, restarts):
    with tl.Executor(folder) as executor:
        executor.update_weights(versions[1])
        shutil.rmtree(folder)
        executor.update_weights(versions[0])
        if restarts:
            os.kill(executor.worker_pids[0], signal.SIGKILL)
        tokens = run(executor, guided()).output_token_ids[0]
    assert [*tokens, EOS] == Engine(versions[0]).run(guided())[0]


async def test_ipc_refuses_a_tokenizer_that_has_changed_since_the_start(folder, versions, tmp_path):
    own, named = tmp_path / "own", tmp_path / "named"
    async with (
        tl.AsyncExecutor(folder) as executor,
        tl.IpcServer(executor, own),
        tl.IpcServer(executor, named, tokenizer=folder),
    ):
        shutil.copy(versions[1] / "tokenizer.json", folder)
        for path in own, named:
            async with tl.IpcClient(path) as client:
                with pytest.raises(tl.UnsupportedError, match=r"tokenizer\.json has changed"):
                    await client.get_tokenizer()


def test_a_folder_has_no_revision(folder):
    with pytest.raises(tl.InvalidArgumentError, match=r"revision='main': .* is a folder"):
        Engine(folder, revision="main")
