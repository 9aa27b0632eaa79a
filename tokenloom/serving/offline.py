"""Answers the calls of OpenAI's protocol with no network, for a batch file. The same call gets the same reply."""

from typing import Any, cast

import msgspec
from starlette.requests import Request

from tokenloom.api.errors import TokenloomError
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.serving.common import web
from tokenloom.serving.common.reply_size import ReplyLimit
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.settings import Settings
from tokenloom.serving.openai import routes as openai
from tokenloom.serving.retrieval import routes as retrieval
from tokenloom.text.tokenizer import Tokenizer

KEY_LENGTH = 32  # of the random end of a reply's id, which the ids within the reply share
NO_LIMIT = 2**62


class OfflineService(Service):
    """Runs the handlers that a server would, on an executor that has started and with its tokenizer.

    `defaults` are fields of SamplingParams, for what a call leaves unset. They include `max_tokens`.
    """

    repeats_replies = True

    def __init__(self, executor: AsyncExecutor, tokenizer: Tokenizer, name: str, defaults: dict[str, Any]) -> None:
        # As a setting, a `max_tokens` that does not fit a prompt would be refused and not lowered.
        super().__init__(executor, Settings(name, None, defaults=defaults | {"max_tokens": None}))
        self.reply_limit = _DefaultLength(defaults["max_tokens"])
        self._use_tokenizer(tokenizer)
        self._refusal = None
        routes = [*openai.routes(self), *retrieval.routes(self)]
        self._handlers = {route.path: cast(web.Endpoint, route.endpoint).handler for route in routes}

    async def post(self, path: str, body: web.Json, key: str) -> tuple[int, web.Json]:
        """Returns the status and the reply. In that, `key` stands for what would be random, and 0 for the time."""
        try:
            response = await self._handlers[path](self, Request({"type": "http"}), msgspec.json.encode(body))
        except TokenloomError as error:
            return web.openai_error_reply(error)
        data = b"".join(cast(web.PartsResponse, response).parts)
        random_key = msgspec.json.decode(data, type=_Reply).id[-KEY_LENGTH:]
        reply = msgspec.json.decode(data.replace(random_key.encode(), key.encode()))
        return response.status_code, reply | {name: 0 for name in ("created", "created_at") if name in reply}


class _Reply(msgspec.Struct):
    id: str


class _DefaultLength(ReplyLimit):
    """Allows a reply of any size, and ends one that has no length of its own at a default."""

    def __init__(self, max_tokens: int) -> None:
        super().__init__(NO_LIMIT)
        self._default = max_tokens

    def max_tokens(self, asked: str, given: int | None, step_bytes: int, echo_bytes: int = 0, least: int = 1) -> int:
        return given or max(self._default, least)
