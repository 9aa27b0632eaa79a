"""The bytes: golden frames, which the Rust tests check too, and seeded noise."""

import json
import tracemalloc
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.bindings.ipc import frames, translate
from tokenloom.bindings.ipc.framing import HEADER, ProtocolError, Splitter, append_frame, decode_untrusted

DOCS = Path(__file__).parents[2] / "docs"
GOLDEN = json.loads((DOCS / "ipc-frames.json").read_text())
KINDS = {"client": frames.FromClient, "server": frames.FromServer}
CALLS = msgspec.msgpack.Decoder(frames.FromClient)
seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@pytest.mark.parametrize(("side", "name"), [(side, name) for side in GOLDEN for name in GOLDEN[side]])
def test_golden_frames(side, name):
    frame, data = msgspec.convert(GOLDEN[side][name]["frame"], KINDS[side]), bytes.fromhex(GOLDEN[side][name]["hex"])
    ours = append_frame(bytearray(), frame)
    shortest = msgspec.msgpack.encode(msgspec.msgpack.decode(ours[4:]))  # a map's size has more than one spelling
    assert (HEADER.unpack_from(ours), HEADER.pack(len(shortest)) + shortest) == ((len(ours) - 4,), data)
    assert msgspec.msgpack.decode(data[4:], type=KINDS[side]) == frame


def test_every_frame_has_an_example_and_every_field_is_documented():
    text = (DOCS / "ipc.md").read_text() + (DOCS / "executor.md").read_text()
    for side, union in KINDS.items():
        assert {kind.__struct_config__.tag for kind in union.__args__} == {
            x["frame"]["type"] for x in GOLDEN[side].values()
        }
    for kind in *frames.FromClient.__args__, *frames.FromServer.__args__, frames.Submission:
        assert [name for name in kind.__struct_fields__ if f"`{name}`" not in text] == []


@seeded
@given(st.lists(st.binary(max_size=40), max_size=6), st.lists(st.integers(0, 300), max_size=9), st.integers(0, 300))
def test_frames_survive_any_cuts_and_a_truncated_one_is_held_back(bodies, cuts, end):
    stream = b"".join(HEADER.pack(len(body)) + body for body in bodies)[:end]
    splitter, cuts = Splitter(40), sorted(cuts)
    seen = [body for a, b in zip([0, *cuts], [*cuts, None], strict=True) for body in splitter.feed(stream[a:b])]
    assert seen == [body for i, body in enumerate(bodies, 1) if 4 * i + sum(map(len, bodies[:i])) <= end]


@seeded
@given(
    st.sampled_from(sorted(GOLDEN["client"])),
    st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=5)), max_size=3),
)
def test_a_damaged_call_is_decoded_or_refused(name, edits):
    data = bytearray.fromhex(GOLDEN["client"][name]["hex"])
    for at, new in edits:
        data[at % len(data) : at % len(data) + 1] = new
    with suppress(ProtocolError, tl.InvalidArgumentError):
        for body in Splitter(1000).feed(data):
            assert isinstance(decode_untrusted(CALLS, body), frames.FromClient)


@seeded
@given(
    st.dictionaries(st.sampled_from(frames.Submission.__struct_fields__), values, max_size=1),
    st.dictionaries(st.sampled_from([*tl.SamplingConfig.__struct_fields__, "cls", "random_seed"]), values, max_size=2),
    st.dictionaries(st.sampled_from(tl.OutputConfig.__struct_fields__), values, max_size=1),
)
def test_any_value_in_any_field_makes_a_request_or_an_error(fields, sampling, output):
    submission = {"id": 1, "input_token_ids": [1], "max_tokens": 1, "sampling": sampling, "output": output} | fields
    with suppress(tl.InvalidArgumentError):
        call = decode_untrusted(CALLS, msgspec.msgpack.encode({"type": "enqueue", "requests": [submission]}))
        assert [type(translate.to_request(each)) for each in call.requests] == [tl.Request]


def test_an_array_that_claims_billions_of_items_takes_no_memory():
    body = b"\x82\xa4type\xa7enqueue\xa8requests\xdd\x7f\xff\xff\xff"
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match="truncated"):
            decode_untrusted(CALLS, body)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
