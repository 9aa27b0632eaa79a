"""Keeps a record of every HTTP request, whether or not a route takes it, and puts its id into the reply."""

from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom.serving.common.call_record import HUNG_UP, ID_HEADER, CallRecord, id_for

SCOPE_KEY = "tokenloom.record"


def record_of(scope: Scope) -> CallRecord:
    """Returns a request's record, which its connection and its route share. The request may be incomplete."""
    if SCOPE_KEY not in scope:
        given = Headers(raw=scope.get("headers", [])).get(ID_HEADER)
        scope[SCOPE_KEY] = CallRecord(id_for(given), is_routine=scope.get("method") in ("GET", "HEAD", "OPTIONS"))
    record: CallRecord = scope[SCOPE_KEY]
    return record


class Recorded:
    """Wraps an application, so that each of its requests has a current record."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = int(message["status"])
                message = {**message, "headers": [*message["headers"], (ID_HEADER.encode(), record.id.encode())]}
            elif not message.get("more_body"):
                record.is_answered = True
            await send(message)

        with record_of(scope).as_current() as record:
            record.status = HUNG_UP  # until a reply begins
            await self._app(scope, receive, send_noting)


def log_refusal(scope: Scope, status: HTTPStatus) -> str:
    """Logs a request that its connection has refused, and returns its id."""
    record = record_of(scope)
    record.status, record.is_routine = status.value, False
    record.log()
    return record.id
