import atexit
import gc
import os
from contextlib import suppress

# Tests run two at a time, and torch's idle threads spin on the other's core. Our own kernels do not read these.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # for the ranks that set a number of threads themselves
gc.set_threshold(50_000)  # every full collection walks all of torch and transformers
atexit.register(gc.freeze)  # and so would those at exit

import pytest
import torch

import tokenloom as tl

import ptxsim

pytest.register_assert_rewrite("helpers", "quantized_twins", "servers", "twins", "written")

# Only the tests marked `gpu` see one. Without it, this process runs Triton's kernels in the simulator.
VISIBLE_GPUS = os.environ.setdefault("TESTED_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))


def show_gpus(environment):
    environment["CUDA_VISIBLE_DEVICES"] = VISIBLE_GPUS
    if VISIBLE_GPUS == "all":
        del environment["CUDA_VISIBLE_DEVICES"]


show_gpus(os.environ)
if HAS_GPU := torch.cuda.is_available():
    torch.cuda.init()
else:
    with suppress(ptxsim.WrongTriton):  # the tests that need the simulator will say so
        ptxsim.install()
os.environ["CUDA_VISIBLE_DEVICES"] = ""

from helpers import DISTILGPT2, tiny_model


def pytest_ignore_collect(collection_path, config):
    """Keeps `pytest -m gpu` from importing files without such tests, whose packages a GPU machine may lack."""
    if config.option.markexpr.split(" and ")[0] == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu_or_simulated"):
        item.add_marker("gpu" if HAS_GPU else "simulated")
    if item.get_closest_marker("exhaustive"):
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def gpu(request):
    """Shows the GPUs to a test marked `gpu` and the simulator to one marked `simulated`, or else skips it."""
    if request.node.get_closest_marker("gpu"):
        if not HAS_GPU:
            pytest.skip("needs an NVIDIA GPU")
        show_gpus(os.environ)
    elif request.node.get_closest_marker("simulated"):
        if HAS_GPU:
            pytest.skip("Triton drives the GPU in this process: hide it with CUDA_VISIBLE_DEVICES= to simulate one")
        ptxsim.install()
    yield
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def as_function(monkeypatch, capfd):
    from commands import in_this_process

    return in_this_process(monkeypatch, capfd)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns the folder of a tiny random Llama, which has no tokenizer."""
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny_model().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_adapters(tmp_path_factory):
    """Returns four random adapters for the tiny model, each with the PEFT model that is its reference."""
    from adapters import KINDS, save_adapter

    folder = tmp_path_factory.mktemp("adapters")
    return [save_adapter(tiny_model(), folder / str(i), i, **kind) for i, kind in enumerate(KINDS, 1)]


@pytest.fixture(scope="session")
def wordy(tmp_path_factory):
    """Returns the folder of a tiny random model with GPT-2's tokenizer, and a chat template that has tool calls."""
    from servers import TOOL_TEMPLATE, tokenizer

    folder = tmp_path_factory.mktemp("wordy")
    tiny_model(vocab_size=50304, eos_token_id=50256).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return str(folder)


@pytest.fixture(scope="session")
def actor(tmp_path_factory):
    """Returns the folder of a model that says the lines of `tests/lines.py`."""
    from lines import REPLIES
    from scripted import save_scripted_model

    return save_scripted_model(tmp_path_factory.mktemp("actor"), REPLIES)


@pytest.fixture(scope="session")
def actor_server(actor):
    from servers import serve

    with serve(actor, "--allowed-origins", "http://page.test") as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def shared_executor(tiny):
    with tl.Executor(tiny, tl.ExecutorConfig(max_beam_width=16)) as executor:
        yield executor


@pytest.fixture
def executor(shared_executor):
    """Lends a test the shared executor of the tiny model. The test must read all its responses."""
    shared_executor.get_latest_iteration_stats()
    yield shared_executor
    assert shared_executor.await_responses(0.0) == []


@pytest.fixture(scope="session")
def solo(tiny):
    """Yields the executor that other runs are compared with. It has reuse off, and is fed one request at a time."""
    config = tl.ExecutorConfig(max_beam_width=16, kv_cache_config=tl.KvCacheConfig(enable_block_reuse=False))
    with tl.Executor(tiny, config) as executor:
        yield executor


@pytest.fixture(scope="session")
def gpt2_server(tmp_path_factory):
    """Yields a server of DistilGPT2 with default settings, and a chat template."""
    from servers import TEMPLATE, serve, tokenizer

    tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serve(DISTILGPT2, "--tokenizer", folder) as server:
        yield server.wait_until_ready()
