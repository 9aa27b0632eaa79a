"""Calls a real `tokenloom serve` over HTTP, gRPC and IPC, and returns its replies as plain JSON values.

`record_samples.py` stores a release's replies, and the tests send the same calls to today's server.
"""

import base64
import json
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import grpc
import msgspec
import requests
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message_factory import GetMessageClass
from packaging.version import Version
from tritonclient.grpc import service_pb2, service_pb2_grpc

DEADLINE_S = 200
MAIN = "import sys; from tokenloom.bindings.cli import main; sys.exit(main())"  # as an installed script has it
GRPC_METHODS = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name

# These differ between runs, machines or releases, so only the types of their values are kept.
VOLATILE = {
    *("created", "created_at", "item_id", "version", "release", "system_fingerprint", "model", "model_id"),
    *("json", "stats", "request_perf_metrics", "model_stats", "modelStats"),
}
AS_LONG_AS_THE_HISTORY = {"batch_stats", "batchStats"}  # Triton's statistics have an entry for each size so far
BATCH_FLAGS = ["--max-tokens", "4"]


class Addresses(NamedTuple):
    http: str
    grpc: str
    ipc: str


def releases():
    """Returns each release's folder of samples, the oldest first."""
    folders = (Path(__file__).parent / "samples").iterdir()
    return sorted(folders, key=lambda folder: Version(folder.name))


def answers_to(batch_file):
    """Returns the path of what a release has written for one of its batch files."""
    is_first_release = batch_file.name == "batch_input.jsonl"
    return batch_file.with_name("batch_output.jsonl" if is_first_release else f"{batch_file.stem}.answers")


@contextmanager
def serving(samples, program=MAIN):
    """Serves the samples' own model, under the name "model"."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder) / "log").open("w") as stderr:
        flags = ["--port", "0", "--grpc-port", "0", "--ipc", f"{folder}/socket", "--kv-cache-tokens", "1024"]
        command = [sys.executable, "-c", program, "serve", "model", *flags, "--kv-events"]
        with subprocess.Popen(command, cwd=samples, stderr=stderr) as server:
            try:
                deadline = time.monotonic() + DEADLINE_S
                while not (ready := re.search(r"Serving HTTP on (\S+), gRPC on (\S+), IPC on (\S+)", log.read_text())):
                    assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.05)
                yield Addresses(*ready.groups())
            finally:
                server.kill()


def stable(value, is_volatile=False):
    """Returns a reply without the values that are not the same in every run."""
    if isinstance(value, dict):
        kept = {key: x for key, x in value.items() if key not in AS_LONG_AS_THE_HISTORY}
        return {str(key): stable(x, is_volatile or _is_volatile(key, x)) for key, x in kept.items()}
    if isinstance(value, list):
        return [stable(item, is_volatile) for item in value]
    return type(value).__name__ if is_volatile else value


def _is_volatile(key, value):
    """An id that is a number is a token's or one that the client chose. One that is a text is random."""
    return isinstance(value, str) if key == "id" else key in VOLATILE


def call_http(addresses, route, body):
    """`route` is a method and a path, as in "GET /info", and may go on with a remark."""
    method, path, *_ = route.split()
    response = requests.request(method, addresses.http + path, json=body, timeout=DEADLINE_S)
    media_type, text = response.headers.get("content-type", "").partition(";")[0], response.content.decode()
    if media_type == "application/json":
        content = json.loads(text)
    elif media_type == "text/event-stream":
        content = [json.loads(data) if data.startswith("{") else data for data in re.findall("data: ?(.*)\n", text)]
    else:
        content = dict(re.findall(r"# TYPE ((?:tokenloom|vllm)\S+) (\S+)", text))  # the metrics' names and kinds
    return {"status": response.status_code, "media_type": media_type, "content": stable(content)}


def call_grpc(addresses, name, fields):
    """Returns the replies, or the name of the error's code."""
    method = GRPC_METHODS[name]
    request = ParseDict(fields, GetMessageClass(method.input_type)(), ignore_unknown_fields=True)
    with grpc.insecure_channel(addresses.grpc) as channel:
        call = getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), name)
        try:
            is_stream = isinstance(call, grpc.StreamStreamMultiCallable)
            replies = call(iter([request]), DEADLINE_S) if is_stream else [call(request, DEADLINE_S)]
            return [stable(_with_floats_decoded(MessageToDict(reply))) for reply in replies]
        except grpc.RpcError as error:
            return error.code().name


def _with_floats_decoded(reply):
    """Turns the bytes of float tensors into numbers, since their last bits differ between types of machine."""
    response = reply.get("inferResponse", reply)
    for index, raw in enumerate(contents := response.get("rawOutputContents", [])):
        if response["outputs"][index]["datatype"] == "FP32":
            contents[index] = [number for (number,) in struct.iter_unpack("<f", base64.b64decode(raw))]
    return reply


def call_ipc(addresses, calls):
    """Sends each call's bytes on one connection, and returns for each its reply, then its request's events."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as incoming:
        connection.settimeout(DEADLINE_S)
        connection.connect(addresses.ipc)
        for call in calls:
            connection.sendall(call)
            reply, events, is_open = None, [], msgspec.msgpack.decode(call[4:])["type"] == "enqueue"
            while reply is None or is_open:
                frame = msgspec.msgpack.decode(incoming.read(*struct.unpack(">I", incoming.read(4))))
                if frame["type"] in ("token", "result", "failed"):
                    events.append(frame)
                else:
                    reply = frame
                is_open = is_open and not (frame.get("is_final") or frame["type"] in ("failed", "error"))
            yield stable([reply, *events])
