"""Today's code still has all that each release had, by the samples that `record_samples.py` took of it.

Additions pass. If one of these fails, mend the code and leave the samples as they are.
"""

import base64
import json
import pickle
import pkgutil
import re
import subprocess
import sys
from contextlib import nullcontext

import msgspec
import pytest

import tokenloom as tl
from tokenloom.bindings.ipc import frames
from tokenloom.cli.abbreviations import spell_out

import wire
from helpers import DEADLINE_S
from surface import describe_commands, describe_name, describe_value, losses, tensorrt_llm_alias

RELEASES = wire.releases()


def test_the_present_version_has_its_samples():
    assert RELEASES[-1].name == tl.__version__


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def samples(request):
    return request.param


@pytest.fixture(scope="module")
def server():
    """Yields one server for all releases' samples. The newest's model has all that the earlier ones had."""
    with wire.serving(RELEASES[-1]) as addresses:
        yield addresses


@pytest.fixture(scope="module")
def llm():
    with tl.LLM(RELEASES[-1] / "model") as llm:
        yield llm


@pytest.fixture
def with_alias():
    with tensorrt_llm_alias():
        yield


def read(samples, name):
    return json.loads((samples / f"{name}.json").read_text())


def stored_pickles(samples):
    return {name: base64.b64decode(each["pickle"]) for name, each in read(samples, "pickles").items()}


def assert_nothing_is_lost(released, today, **options):
    lost = losses(released, today, **options)
    assert not lost, "\n".join(lost)


def assert_same_replies(released, replies):
    assert_nothing_is_lost({name: each["reply"] for name, each in released.items()}, replies)


def test_names_keep_their_members_parameters_and_defaults(samples, with_alias):
    released, today = read(samples, "names"), {}
    for name, described in released.items():
        try:
            value = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            continue
        is_alias = "same_as" in described and value is pkgutil.resolve_name(described["same_as"])
        today[name] = described if is_alias else describe_name(value)
    assert_nothing_is_lost(released, today, tolerance=0)


def test_commands_keep_their_flags(samples, monkeypatch):
    monkeypatch.delenv("TOKENLOOM_API_KEY", raising=False)
    assert_nothing_is_lost(read(samples, "commands"), describe_commands(), tolerance=0)


@pytest.mark.parametrize("command", ["generate", "serve", "run", "check", "bench"])
def test_abbreviated_flags_keep_their_meaning(samples, command):
    def meanings(word, described):
        """Returns the flags that argparse could take a word for."""
        return [word] if word in described else [flag for flag in described if flag.startswith(word)]

    released, today = read(samples, "commands")[command], describe_commands()[command]
    for word in {flag[:length] for flag in released if flag.startswith("--") for length in range(3, len(flag))}:
        if len(meant := meanings(word, released)) == 1:
            assert meanings(spell_out([command, word])[1], today) == meant, word


def test_an_abbreviation_takes_its_value_either_way_and_text_stays_text(as_function):
    for arguments in ["--lo", "nameless"], ["--lo=nameless"]:
        assert "--lora: expected NAME=PATH" in as_function("serve", "model", "--port", 0, *arguments).stderr
    assert spell_out(["generate", "model", "--m=5", "--", "--m"]) == [
        "generate",
        "model",
        "--max-tokens=5",
        "--",
        "--m",
    ]
    assert spell_out(["run", "script.py", "--m"]) == ["run", "script.py", "--m"]


def test_pickled_classes_load_as_todays(samples, with_alias):
    for name, data in read(samples, "class_pickles").items():
        assert pickle.loads(base64.b64decode(data)) is pkgutil.resolve_name(name)


def test_pickles_load_to_equal_values(samples):
    released = {name: each["value"] for name, each in read(samples, "pickles").items()}
    today = {name: describe_value(pickle.loads(data)) for name, data in stored_pickles(samples).items()}
    assert_nothing_is_lost(released, today, tolerance=0)


def test_pickles_load_in_a_process_that_has_not_imported_tokenloom():
    """The first pickle names a module that has moved, whose alias then has to appear during its own import."""
    stored = {f"{folder.name} {name}": x for folder in RELEASES for name, x in read(folder, "pickles").items()}
    pickles = {name: data for name, x in stored.items() if b"torch" not in (data := base64.b64decode(x["pickle"]))}
    released = {name: stored[name]["value"] for name in pickles}
    program = (
        "import pickle, sys; given = pickle.load(sys.stdin.buffer);"
        "pickle.dump({name: pickle.loads(data) for name, data in given.items()}, sys.stdout.buffer)"
    )
    for class_name in "DebugConfig", "SamplingParams":
        first = next(name for name in pickles if name.endswith(f":{class_name}"))
        given = pickle.dumps({first: pickles[first]} | pickles)
        loaded = pickle.loads(subprocess.check_output([sys.executable, "-c", program], input=given, timeout=DEADLINE_S))
        assert_nothing_is_lost(released, {name: describe_value(x) for name, x in loaded.items()}, tolerance=0)


def test_frames_are_read_and_written_as_they_were(samples):
    for name, text in read(samples, "frames").items():
        body = bytes.fromhex(text)[4:]  # the length before it is checked by the calls to a server
        written = msgspec.msgpack.encode(msgspec.msgpack.decode(body, type=getattr(frames, name)))
        assert_nothing_is_lost(msgspec.msgpack.decode(body), msgspec.msgpack.decode(written), where=name, tolerance=0)


def test_http_routes_give_the_same_replies(samples, server):
    released = read(samples, "http")
    assert_same_replies(released, {route: wire.call_http(server, route, x["sent"]) for route, x in released.items()})


def test_grpc_methods_give_the_same_replies(samples, server):
    released = read(samples, "grpc")
    assert_same_replies(released, {name: wire.call_grpc(server, name, x["sent"]) for name, x in released.items()})


def test_ipc_calls_give_the_same_replies(samples, server):
    released = read(samples, "ipc")
    replies = wire.call_ipc(server, [bytes.fromhex(each["sent"]) for each in released.values()])
    assert_same_replies(released, dict(zip(released, replies, strict=True)))


def test_batch_files_get_the_same_answers(samples, llm, as_function, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenloom.cli.generate._start", lambda _: nullcontext(llm))  # one start for all the files
    files = [*samples.glob("batch_input.jsonl"), *(x for x in samples.glob("batches/*") if x.suffix != ".answers")]
    assert files
    for given in files:
        done = as_function("generate", "model", "--input", given, "--output", tmp_path / given.name, *wire.BATCH_FLAGS)
        released, today = (
            [wire.stable(json.loads(line)) for line in path.read_text().splitlines()]
            for path in (wire.answers_to(given), tmp_path / given.name)
        )
        assert_nothing_is_lost(released, today, where=given.name)
        assert done.returncode == any(each.get("error") for each in released), done.stderr


def test_losses_are_noticed_and_additions_are_not():
    released = {"kept": [1, {"x": 0.5}], "gone": 1, "changed": "a", "shorter": [1, 2]}
    today = {"kept": [1, {"x": 0.5001, "new": 0}], "changed": "b", "shorter": [1]}
    assert [re.match(r"/(\w+)", loss)[1] for loss in losses(released, today)] == ["gone", "changed", "shorter"]
