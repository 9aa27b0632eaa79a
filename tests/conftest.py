import pytest

import tokenloom as tl

pytest.register_assert_rewrite("helpers")

from helpers import tiny_model  # noqa: E402


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny_model().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def shared_executor(tiny):
    with tl.Executor(tiny, tl.ExecutorConfig(max_beam_width=16)) as executor:
        yield executor


@pytest.fixture
def executor(shared_executor):
    """Default settings on the tiny model. A test must leave it as it found it."""
    shared_executor.get_latest_iteration_stats()
    yield shared_executor
    assert shared_executor.await_responses(0.0) == []


@pytest.fixture(scope="session")
def solo(tiny):
    """What every other way of running a request is compared with: reuse off, and fed one request at a time."""
    config = tl.ExecutorConfig(max_beam_width=16, kv_cache_config=tl.KvCacheConfig(enable_block_reuse=False))
    with tl.Executor(tiny, config) as executor:
        yield executor
