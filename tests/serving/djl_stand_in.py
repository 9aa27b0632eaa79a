"""A stand-in for DJL Serving, which cannot be installed: its `djl_python` module, and the front end that calls it.

It follows DJL's `inputs.py`, `outputs.py` and two engines, and `PyPredictor`, `PyProcess` and `Request` in its Java.
"""

import asyncio
import inspect
import json
import re
import sys
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from tokenloom.bindings import djl

DEADLINE_S = 100
HEADERS = {"Content-Type": "application/json", "Host": "localhost"}


class Content(list):
    """Holds pairs of a key and bytes."""

    def key_at(self, index):
        return self[index][0]


class Input:
    def __init__(self, properties, content=()):
        self.properties, self.content = dict(properties), Content(content)

    def get_properties(self):
        return self.properties

    def get_content(self):
        return self.content

    def is_empty(self):
        return not self.content

    def is_batch(self):
        return int(self.properties.get("batch_size", 1)) > 1

    def get_batches(self):
        clients = [Input({}) for _ in range(int(self.properties["batch_size"]))]
        for key, value in self.content:
            index, name = re.fullmatch(r"batch_(\d{3})\.(.*)", key).groups()
            clients[int(index)].content.append((name, value))
        return clients

    def get_as_json(self):
        return json.loads(dict(self.content)["data"].decode())


class Output:
    def __init__(self, code=200):
        self.code, self.properties, self.content, self.stream = code, {}, [], None

    def add_property(self, key, value):
        self.properties[key] = value
        return self

    def add(self, value, key=None, batch_index=None):
        if not isinstance(value, bytes):
            value = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode()
        self.content.append((key if batch_index is None else f"batch_{batch_index}.{key or ''}", value))
        return self

    def add_stream_content(self, steps):
        self.stream = steps

    def error(self, text, code=424, message="prediction failure"):
        self.code = code
        self.add_property("content-type", "application/json")
        return self.add({"code": code, "message": message, "error": text})

    @staticmethod
    def binary_encode(fields):
        """DJL has a format of its own for this record of strings, which only its front end reads."""
        return json.dumps({key: str(value) for key, value in fields.items()}, ensure_ascii=False).encode()


class Reply(NamedTuple):
    """Holds what one HTTP client gets."""

    status: int
    content_type: str
    chunks: list[bytes]

    def json(self):
        return json.loads(b"".join(self.chunks))

    def lines(self):
        return list(map(json.loads, b"".join(self.chunks).splitlines()))


class Djl:
    """Calls the handler as DJL does. Only the first call has the options, and later ones have a client's headers.

    `arguments` are those of the Python engine's command line, which it puts over every call's properties.
    """

    def __init__(self, options, arguments):
        self._arguments = {"model_dir": ".", "device_id": "-1"} | arguments
        self._is_async = options.get("async_mode") == "true"
        first = Input(options | self._arguments)
        self.start = _run(self._invoke_async(first))[0] if self._is_async else self._invoke(first)

    def post(self, body, headers=None):
        return self.post_together(body, headers=headers)[0]

    def post_together(self, *bodies, headers=None):
        """Returns the replies to clients that call at once. A body of None is a call without content."""
        headers = HEADERS | (headers or {})
        contents = [
            [] if x is None else [("data", x if isinstance(x, bytes) else json.dumps(x).encode())] for x in bodies
        ]
        if self._is_async:
            calls = [self._invoke_async(Input(headers | self._arguments, content)) for content in contents]
            return list(map(_reply_of_records, _run(_gather(calls))))
        if len(bodies) == 1:
            return [_reply_of(self._invoke(Input(headers | self._arguments, contents[0])))]
        return self._post_batch(contents, headers)

    def _post_batch(self, contents, headers):
        size = len(contents)
        properties = {f"batch_{i:03}.{key}": value for i in range(size) for key, value in headers.items()}
        content = [(f"batch_{i:03}.{key}", value) for i, pairs in enumerate(contents) for key, value in pairs]
        output = self._invoke(Input(properties | {"batch_size": str(size)} | self._arguments, content))
        if output.code >= 300:
            return [_reply_of(output)] * size
        assert output.stream is None and len(output.content) == size, "Batch output size mismatch"
        entries = {int(re.fullmatch(r"batch_(\d+)\..*", key)[1]): value for key, value in output.content}
        return [Reply(output.code, output.properties["content-type"], [entries[i]]) for i in range(size)]

    def _invoke(self, inputs):
        try:
            output = djl.handle(inputs) or Output(204)
        except Exception as error:
            return Output().error(str(error))
        assert isinstance(output, Output), "Invalid output type"
        return output

    async def _invoke_async(self, inputs):
        try:
            output = await djl.handle(inputs) or Output(204)
        except Exception as error:
            return [Output().error(str(error))]
        return [each async for each in output] if inspect.isasyncgen(output) else [output]


def _run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, DEADLINE_S))


async def _gather(calls):
    return await asyncio.gather(*calls)


def _reply_of(output):
    chunks = [value for _, value in output.content]
    if output.stream is not None:
        chunks = [json.dumps({"outputs": step}).encode() + b"\n" for step in output.stream]
    return Reply(output.code, output.properties.get("content-type"), chunks)


def _reply_of_records(outputs):
    """Reads the outputs of async mode. A client waits until one of them is marked as the last."""
    assert all(output.code == 200 for output in outputs), "DJL would drop the error's text"
    records = [json.loads(output.content[0][1]) for output in outputs]
    assert [record["last"].lower() == "true" for record in records] == [False] * (len(records) - 1) + [True]
    content_type, last = outputs[-1].properties["content-type"], records[-1]
    if "code" in last:
        return Reply(
            int(last["code"]), content_type, [json.dumps({"code": int(last["code"]), "error": last["error"]}).encode()]
        )
    return Reply(200, content_type, [record["data"].encode() for record in records])


@contextmanager
def djl_process(options, llm=None, **arguments):
    """Yields DJL with a handler that is as new. Given an `llm`, the handler gets that in place of loading one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "djl_python", sys.modules[__name__])
        patch.setattr(djl, "_options", None)
        patch.setattr(djl, "_llm", None)
        if llm:
            patch.setattr(djl, "LLM", lambda *_, **__: llm)
        try:
            yield Djl(options, arguments)
        finally:
            if djl._llm and not llm:
                djl._llm.shutdown()
