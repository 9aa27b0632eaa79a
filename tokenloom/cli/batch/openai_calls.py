"""Answers the entries of OpenAI's batch format, in its output format."""

import hashlib
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.cli.batch.entries import Answer, Entry, Record, settings_in
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.serving.offline import KEY_LENGTH, OfflineService
from tokenloom.text.greedy import apply_command_line_rule
from tokenloom.text.llm import LLM

EMBEDDINGS = "/v1/embeddings"
URLS = "/v1/chat/completions", "/v1/completions", "/v1/responses", EMBEDDINGS
# The command names the model, and a file holds whole replies.
DECIDED = "model", "stream", "stream_options"


class OpenAiCalls:
    """Passes each entry to the route that it names. `flags` are the fields of SamplingParams that bodies override."""

    def __init__(self, llm: LLM, model_name: str, flags: Record) -> None:
        async def make_service(executor: AsyncExecutor) -> OfflineService:
            return OfflineService(executor, llm.codec, model_name, flags)

        self._executor, self._flags = llm.executor, flags
        self._service = llm.executor.run_task(make_service).result()

    def start(self, entry: Entry) -> Callable[[], Answer]:
        """Returns the call that waits for the entry's answer."""
        key = hashlib.sha256(msgspec.json.encode(entry)).hexdigest()[:KEY_LENGTH]
        custom_id = entry.value.get("custom_id") if isinstance(entry.value, dict) else None
        record = {"id": f"batch_req_{key}", "custom_id": custom_id, "response": None, "error": None}
        try:
            url, body = self._call_of(entry)
        except InvalidArgumentError as error:
            return partial(Answer, record | {"error": {"code": "invalid_request", "message": str(error)}})
        reply = self._executor.run_task(lambda _: self._service.post(url, body, key))

        def complete() -> Answer:
            status, content = reply.result()
            response = {"status_code": int(status), "request_id": f"req_{key}", "body": content}
            usage = content.get("usage", {})
            num_tokens = usage.get("completion_tokens") or usage.get("output_tokens") or 0
            return Answer(record | {"response": response}, num_tokens, status < HTTPStatus.INTERNAL_SERVER_ERROR)

        return complete

    @staticmethod
    def error_in(record: Record) -> str | None:
        error = record["error"] or record["response"]["body"].get("error")
        return str(error["message"]) if error else None

    def _call_of(self, entry: Entry) -> tuple[str, Record]:
        given: Any = entry.value
        if entry.error or not (isinstance(given, dict) and isinstance(given.get("body"), dict)):
            raise InvalidArgumentError(entry.error or 'expected an object with "custom_id", "url" and "body"')
        if given.get("method") not in ("POST", "post", None):
            raise InvalidArgumentError(f"method={given['method']!r:.100}: expected POST")
        if (url := given.get("url")) not in URLS:
            raise InvalidArgumentError(f"url={url!r:.100}: expected one of {', '.join(URLS)}")
        body = settings_in(given["body"], [name for name in given["body"] if name not in DECIDED])
        if url != EMBEDDINGS and apply_command_line_rule(self._flags | body).get("temperature") == 0:
            body["temperature"] = 0
        return url, body
