"""DJL's handler against a stand-in for `djl_python`, which cannot be installed."""

import json
import sys
from types import SimpleNamespace

import pytest

import tokenloom as tl
from tokenloom.bindings import djl

from helpers import DISTILGPT2
from servers import PROMPT, greedy

PROPERTIES = {"model_id": DISTILGPT2, "model_dir": ".", "dtype": "fp32"}


class Input:
    def __init__(self, *bodies, **properties):
        self._bodies, self.get_properties = bodies, lambda: PROPERTIES | properties
        self.is_empty, self.is_batch = lambda: not bodies, lambda: len(bodies) > 1
        self.get_content = lambda: SimpleNamespace(key_at="batch_{}.data".format)

    def get_batches(self):
        return list(map(Input, self._bodies))

    def get_as_json(self):
        return json.loads(json.dumps(self._bodies[0]))


class Output:
    def __init__(self):
        self.code, self.properties, self.content = 200, {}, {}

    def add_property(self, key, value):
        self.properties[key] = value

    def add(self, value, key=None, batch_index=None):
        self.content[batch_index] = json.loads(json.dumps(value))

    def add_stream_content(self, generator):
        self.content = list(generator)

    def error(self, text, code=424):
        self.code, self.content = code, text
        return self


@pytest.fixture(scope="module", autouse=True, params=[1, pytest.param(2, marks=pytest.mark.slow)], ids="pp{}".format)
def loaded(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "djl_python", SimpleNamespace(Output=Output))
        patch.setattr(djl, "_llm", None)
        with pytest.raises(tl.UnsupportedError, match="rolling_batch"):
            djl.handle(Input(rolling_batch="auto"))
        assert djl.handle(Input(pipeline_parallel_degree=str(request.param))) is None
        assert len(djl._llm.executor.worker_pids) == request.param
        yield
        djl._llm.shutdown()


def test_a_length_for_each_prompt_and_batches():
    body = {"inputs": [PROMPT, "Hello"], "parameters": {"max_seq_len": [12, 3], "top_k": 1, "top_p": 0.0}}
    expected = [{"generated_text": PROMPT + greedy()}, {"generated_text": "Hello" + greedy("Hello", 3)}]
    assert djl.handle(Input(body)).content == {None: expected}
    beams = {"inputs": PROMPT, "parameters": {"max_new_tokens": 6, "num_beams": 3, "return_full_text": False}}
    assert djl.handle(Input(body, beams)).content == {
        0: expected,
        1: [{"generated_text": greedy(count=6, num_beams=3)}],
    }


def test_streaming():
    output = djl.handle(
        Input({"inputs": [PROMPT, "Hello"], "parameters": {"max_length": [12, 3]}}, enable_streaming="true")
    )
    assert (output.properties["content-type"], len(output.content)) == ("application/jsonlines", 12)
    assert list(map("".join, zip(*output.content, strict=True))) == [greedy(), greedy("Hello", 3)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([], '"inputs"'),
        ({"inputs": [1]}, '"inputs"'),
        ({"inputs": "a", "parameters": {"max_seq_len": [1, 2]}}, "2 lengths for 1"),
        ({"inputs": "a", "parameters": {"repetition_penalty": 0}}, "repetition_penalty"),
        ({"inputs": "a", "parameters": {"typical_p": 0.5}}, "typical_p"),
    ],
)
def test_bad_input_is_an_error_reply(body, message):
    output = djl.handle(Input(body))
    assert output.code == 424 and message in output.content
