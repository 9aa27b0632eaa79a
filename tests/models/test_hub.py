"""A hub model is one commit, of which only what is needed is downloaded, and what is cached needs no network."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tokenloom as tl
from tokenloom.bindings import djl
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.storage.identity import find_again, folder_of
from tokenloom.text.tokenizer import Tokenizer

from helpers import DEADLINE_S, DISTILGPT2, SMOL, Engine, request, spread, warnings_in
from mock_hub import NAME, serving_hub
from versions import PROMPT, guided, save_version, stream_across_a_kill, version_of


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [save_version(tmp_path_factory.mktemp("version"), number, max_shard_size="200KB") for number in range(2)]


@pytest.fixture(scope="module")
def outputs(versions):
    first, second = (Engine(folder).run(request(PROMPT)) for folder in versions)
    assert first != second
    return [first, second]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def hub(cache, monkeypatch, versions):
    with serving_hub(cache, monkeypatch) as hub:
        hub.commit(versions[0])
        yield hub


@pytest.fixture
def load(outputs):
    """Returns a function that loads the hub's model and its tokenizer, and returns their version and the commit."""

    def load(**config):
        limits = (engine := Engine(NAME, **config)).runner.limits
        version = outputs.index(engine.run(request(PROMPT)))
        assert version_of(Tokenizer.load(limits.identity)) == version
        return version, limits.model.commit

    return load


def forget_listings(cache):
    """Leaves the cache as a client would have that records neither a commit's files nor those that it lacks."""
    for folder in [*cache.glob("*/trees"), *cache.glob("*/.no_exist")]:
        shutil.rmtree(folder)


def fetch_one_by_one(names):
    for name in names:
        huggingface_hub.hf_hub_download(NAME, name)


def checkpoint_files(folder):
    return [path.name for path in folder.iterdir() if "model" in path.name or path.name == "config.json"]


def test_a_cached_model_keeps_its_commit_and_asks_nothing_when_the_hub_moves_on(hub, load, versions):
    assert load() == (expected := (0, hub.refs["main"]))
    hub.commit(versions[1])
    hub.requests.clear()
    assert load() == expected and hub.requests == []


def test_a_tokenizer_that_is_not_cached_comes_from_the_commit_of_the_cached_weights(hub, load, versions):
    fetch_one_by_one(checkpoint_files(versions[0]))
    expected = 0, hub.refs["main"]
    hub.commit(versions[1])
    assert version_of(Tokenizer.load(NAME)) == 0 and load() == expected
    hub.go_down()
    assert load() == expected and hub.requests == []


def test_a_hub_that_moves_on_during_the_download_changes_nothing(hub, load, versions):
    expected = 0, hub.refs["main"]
    hub.before_download = lambda name: name == "config.json" and hub.commit(versions[1])
    assert load() == expected


@pytest.mark.parametrize("filler", ["transformers", "transformers without listings", "single files"])
def test_a_sharded_model_that_another_program_has_cached_loads_with_no_network(hub, load, cache, versions, filler):
    if filler == "single files":
        fetch_one_by_one(path.name for path in versions[0].iterdir() if path.name != "generation_config.json")
    else:
        transformers.AutoModelForCausalLM.from_pretrained(NAME)
        transformers.AutoTokenizer.from_pretrained(NAME)
    if filler != "transformers":
        forget_listings(cache)
    hub.go_down()
    assert load() == (0, hub.refs["main"]) and hub.requests == []


@pytest.mark.slow
def test_a_cache_whose_branch_a_tokenizer_has_moved_on_still_loads_offline(hub, load, versions, caplog):
    expected = load()
    hub.commit(versions[1])
    transformers.AutoTokenizer.from_pretrained(NAME)
    hub.go_down()
    assert load() == expected and expected[1] in warnings_in(caplog)[0]
    with pytest.raises(tl.ModelError, match=r"did not give its .* at revision="):
        load(revision="main")
    hub.is_down = False
    assert load() == (1, hub.refs["main"])


@pytest.mark.slow
def test_another_branch_never_stands_in_for_main(hub, load, versions):
    hub.commit(versions[1], "step-1000")
    load(revision="step-1000")
    hub.go_down()
    with pytest.raises(tl.ModelError, match=r"the hub did not give its config\.json"):
        load()


def test_revision_names_a_branch_a_tag_or_a_commit_online_and_offline(hub, load, versions):
    first, second = hub.refs["main"], hub.commit(versions[1], "v2")
    with pytest.raises(tl.ModelError, match=f"revision='v3': {NAME} has no such branch, tag or commit"):
        load(revision="v3")
    for _ in range(2):
        assert [load(revision=each) for each in ("v2", first, second)] == [(1, second), (0, first), (1, second)]
        assert not (hub.is_down and hub.requests)
        hub.go_down()


def test_a_tokenizer_that_is_named_apart_downloads_no_weights_and_then_needs_no_network(hub):
    assert version_of(Tokenizer.load(NAME)) == 0 and not [name for name in hub.downloads if "model" in name]
    hub.go_down()
    assert version_of(Tokenizer.load(NAME)) == 0 and hub.requests == []


def test_only_the_needed_files_are_downloaded_and_shards_come_side_by_side(hub, load, versions):
    others = "pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "onnx/config.json", "README.md"
    hub.commit(versions[0], **dict.fromkeys(others, b"Anything"))
    all_shards = threading.Barrier(len(list(versions[0].glob("*.safetensors"))), timeout=DEADLINE_S)
    hub.before_download = lambda name: name.endswith(".safetensors") and all_shards.wait()
    load()
    assert all_shards.parties > 1 and sorted(hub.downloads) == sorted(path.name for path in versions[0].iterdir())


@pytest.mark.slow
def test_a_model_that_has_only_a_bin_file_loads_online_and_offline(hub, load, versions, tmp_path):
    folder = shutil.copytree(versions[0], tmp_path / "model", ignore=shutil.ignore_patterns("model*"))
    shards = map(load_file, versions[0].glob("*.safetensors"))
    torch.save({name: tensor for shard in shards for name, tensor in shard.items()}, folder / "pytorch_model.bin")
    expected = 0, hub.commit(folder)
    assert load() == expected
    hub.go_down()
    assert load() == expected and hub.requests == []


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_downloaded(hub, versions):
    config = json.loads((versions[0] / "config.json").read_text()) | {"intermediate_size": 10**10}
    hub.commit(versions[0], **{"config.json": json.dumps(config).encode()})
    with pytest.raises(tl.ModelError, match="too large for memory"):
        Engine(NAME)
    assert hub.downloads == ["config.json"]


def test_modelopts_config_is_read_before_the_weights_and_again_from_the_cache(hub):
    folder = Path(__file__).parent / "quantized" / "modelopt-fp8"
    hub.commit(folder, **{"hf_quant_config.json": b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'})
    with pytest.raises(tl.ModelError, match=r"hf_quant_config.json's quantization.quant_algo='W4A8_AWQ'"):
        Engine(NAME)
    assert hub.downloads == ["config.json", "hf_quant_config.json"]
    hub.commit(folder)
    online = Checkpoint(NAME).encoded.keys()
    hub.go_down()
    assert Checkpoint(NAME).encoded.keys() == online and len(online) == 7


@pytest.mark.slow
def test_an_unfinished_download_is_resumed(hub, load, cache):
    expected = load()
    for name in "generation_config.json", "model-00001-*", "chat_template.jinja":
        (missing := next(cache.glob(f"*/snapshots/*/{name}"))).unlink()
        assert load() == expected and missing.exists()


def test_what_the_hub_does_not_have_gets_a_clear_error(hub, versions, tmp_path):
    with pytest.raises(tl.ModelError, match=r"acme/other is not a folder, and the hub did not give its config\.json"):
        Engine("acme/other")
    with pytest.raises(tl.ModelError, match="neither a folder nor a hub id"):
        Engine("/no/such/folder")
    hub.commit(shutil.copytree(versions[0], tmp_path / "model", ignore=shutil.ignore_patterns("model*", "tok*")))
    with pytest.raises(tl.ModelError, match=r"has no model\.safetensors or pytorch_model\.bin"):
        Engine(NAME)
    with pytest.raises(tl.ModelError, match="tokenizer"):
        Tokenizer.load(NAME)


def test_a_restart_downloads_the_same_commit_into_an_emptied_cache(hub, cache, versions):
    pinned = Checkpoint(NAME).identity
    hub.commit(versions[1])
    shutil.rmtree(cache)
    found = find_again(pinned)
    assert found.commit == pinned.commit
    assert all((folder_of(found) / x.name).read_bytes() == (versions[0] / x.name).read_bytes() for x in found.files)


def test_guides_use_the_tokenizer_of_the_loaded_commit(hub, versions):
    hub.commit(versions[1], "v2")
    engine = Engine(NAME, revision="v2")
    hub.go_down()
    assert set(engine.run(guided())[0]) <= {Tokenizer.load(NAME, "v2").encode("a")[0], 256} and hub.requests == []


def test_djl_passes_its_revision_on(monkeypatch):
    monkeypatch.setattr(djl, "LLM", lambda model, **fields: fields["revision"])
    assert djl._load({"model_id": NAME, "revision": "v2"}) == "v2"


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_restart_keeps_its_commit_after_the_cache_has_been_updated(hub, versions, tp_size):
    def update():
        hub.commit(versions[1])
        huggingface_hub.snapshot_download(NAME)

    commit = hub.refs["main"]
    with tl.LLM(NAME, spread(tp_size, 1)) as llm:
        assert (version_of(llm.codec), llm.executor.model_info.commit) == (0, commit)
        assert stream_across_a_kill(llm.executor) == stream_across_a_kill(llm.executor, update)


@pytest.mark.slow
def test_the_commands_take_a_revision(hub, versions):
    def printed(*arguments):
        command = [sys.executable, "-m", "tokenloom", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, check=True, timeout=3 * DEADLINE_S).stdout

    hub.commit(versions[1], "v2")
    options = "Hi", "--max-tokens", 8
    assert printed("generate", NAME, *options, "--revision", "v2") == printed("generate", versions[1], *options)
    hub.go_down()
    assert b"PASSED" in printed("check", NAME, "--revision", "v2") and hub.requests == []


@pytest.mark.slow
@pytest.mark.parametrize("model", [DISTILGPT2, SMOL])
def test_a_real_tokenizer_is_the_one_that_transformers_loads_by_name(model):
    ours = Tokenizer.load(pinned := Checkpoint(model).identity)
    theirs = transformers.AutoTokenizer.from_pretrained(model, revision=pinned.commit)
    assert (ours.to_json(), ours.tokenizer.chat_template) == (theirs.backend_tokenizer.to_str(), theirs.chat_template)
