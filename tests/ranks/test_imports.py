"""No two threads import at once. If each waits for a module of the other's, Python gives one a half-made module.

That depends on timing, so these tests fail at any overlap, and not only at one that has done harm.
"""

import json
import shutil
import sys
import uuid
from pathlib import Path

import pytest

import import_watch
from adapters import KINDS, save_adapter
from gguf_files import write_with_tokenizer
from helpers import DISTILGPT2, tiny_model
from import_watch import CLASH
from jobs import MPICH, job
from servers import serve_as_command

pytestmark = pytest.mark.slow
spawned_or_launched = pytest.mark.parametrize("launcher", [[], [*MPICH, "-n", 2]], ids=["spawned", "launched"])


@pytest.fixture(scope="module", autouse=True)
def watching(tmp_path_factory):
    shutil.copy(import_watch.__file__, (folder := tmp_path_factory.mktemp("watch")) / "sitecustomize.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        yield


def clashes_in(code, *arguments, launcher=()):
    prelude = "import sys, time, tokenloom as tl; from concurrent.futures import ThreadPoolExecutor\n"
    status, _, err = job(*launcher, sys.executable, "-c", prelude + code, *arguments)
    assert status == 0, err
    return [line for line in err.splitlines() if CLASH in line]


def test_the_watch_sees_two_threads_that_import_at_once():
    assert clashes_in("ThreadPoolExecutor().submit(__import__, 'torch'); import transformers")


def test_the_watch_ignores_a_thread_that_is_slow_to_leave_a_finished_import():
    code = """
import threading
has_finished, may_leave = threading.Event(), threading.Event()
def stall(frame, event, _):
    if event == "return" and frame.f_code.co_name == "_find_and_load":
        has_finished.set()
        may_leave.wait(60)
threading.setprofile(stall)
ThreadPoolExecutor().submit(__import__, "colorsys")
assert has_finished.wait(60)
import wave
may_leave.set()
"""
    assert not clashes_in(code)


@spawned_or_launched
def test_an_llm_that_starts(wordy, launcher):
    code = """
with tl.LLM(sys.argv[1]) as llm:
    if llm.executor.can_enqueue_requests():
        llm.chat([{"role": "user", "content": "Hello"}], tl.SamplingParams(max_tokens=2))
"""
    assert not clashes_in(code, wordy, launcher=launcher)


@spawned_or_launched
def test_a_server_that_starts_with_an_adapter(wordy, tmp_path, launcher):
    save_adapter(tiny_model(vocab_size=50304), tmp_path, 1, **KINDS[1])
    with serve_as_command(wordy, "--lora", f"tuned={tmp_path}", launcher=launcher) as server:
        body = {"model": "tuned", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
        assert server.wait_until_ready().post("/v1/chat/completions", body).ok
        assert CLASH not in server.log()


def test_a_program_that_imports_while_the_checksums_of_large_files_are_taken():
    assert not clashes_in("with tl.Executor(sys.argv[1]): from transformers import AutoTokenizer", DISTILGPT2)


def test_tokenizers_of_two_kinds_that_load_together(wordy, tmp_path):
    write_with_tokenizer(path := tmp_path / "tiny.gguf")
    code = """
from tokenloom.text.tokenizer import Tokenizer
pool = ThreadPoolExecutor(4)
for loading in [pool.submit(call, name) for call in (Tokenizer.preload, Tokenizer.load) for name in sys.argv[1:]]:
    loading.result()
"""
    assert not clashes_in(code, wordy, path)


def test_an_update_right_after_the_first_guided_request_was_cancelled(wordy, tmp_path):
    update = Path(shutil.copytree(wordy, tmp_path / "update"))
    config = json.loads((update / "config.json").read_text())
    config["run"] = uuid.uuid4().hex  # a config that is not in the cache makes the rank import transformers
    (update / "config.json").write_text(json.dumps(config))
    code = """
tl.Executor(sys.argv[1]).shutdown()  # whereas this one is cached from now on
with tl.Executor(sys.argv[1]) as executor:
    guide = tl.GuidedDecodingParams(tl.GuidedDecodingParams.GuideType.REGEX, "a+")
    request_id = executor.enqueue_request(tl.Request([1], 5, guided_decoding_params=guide))
    time.sleep(0.1)
    executor.cancel_request(request_id)
    executor.update_weights(sys.argv[2])
"""
    assert not clashes_in(code, wordy, update)
