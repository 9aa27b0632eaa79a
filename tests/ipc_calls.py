"""Calls an IPC server frame by frame."""

import socket

import msgspec

from tokenloom.bindings.ipc.framing import HEADER

from helpers import DEADLINE_S, ENDLESS


class Bare:
    """A client written from the docs alone."""

    def __init__(self, path, version=1):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(DEADLINE_S)
        self.socket.connect(str(path))
        self.file = self.socket.makefile("rb")
        self.hello = version and self.call("hello", version=version)

    def send(self, kind, **fields):
        body = msgspec.msgpack.encode({"type": kind} | fields)
        self.socket.sendall(HEADER.pack(len(body)) + body)

    def read(self):
        header = self.file.read(4)
        return msgspec.msgpack.decode(self.file.read(int.from_bytes(header, "big"))) if header else None

    def call(self, kind, **fields):
        self.send(kind, **fields)
        while "id" in (frame := self.read()):
            pass
        return frame

    def enqueue(self, id=1, prompt=(5, 6), max_tokens=ENDLESS, **fields):
        self.send("enqueue", requests=[{"id": id, "input_token_ids": prompt, "max_tokens": max_tokens} | fields])

    def events(self):
        events = []
        while not (events and (events[-1].get("is_final") or events[-1]["type"] == "failed")):
            events += [frame] if "id" in (frame := self.read()) else []
        return events

    def close(self):
        self.file.close()
        self.socket.close()
