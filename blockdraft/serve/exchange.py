"""One request for an answer, from its first byte to the last of its reply.

It speaks ASGI itself, since it must see a client leave while nothing is being sent.
"""

import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from blockdraft.serve.errors import ApiError, log_fault, server_fault
from blockdraft.serve.prompts import Prepared, ServedModel
from blockdraft.serve.replies import Reply
from blockdraft.serve.scheduler import Scheduler

STALL_SECONDS = 60  # for a client to send its body, or to take a piece of the reply
LAST_WORDS_SECONDS = 1
LARGE_BODY = 100_000  # bytes
CLIENT_LEFT = 499  # in the metrics, as nginx counts it
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
ERROR_HEADERS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}


def json_response(body: Any, status: int = HTTPStatus.OK) -> Response:
    """In ASCII, as JSON can hold half of a surrogate pair, and UTF-8 cannot."""
    return Response(json.dumps(body), status, ERROR_HEADERS.get(status), "application/json")


def event(body: Any) -> str:
    return f"data: {json.dumps(body)}\n\n"


@dataclass(frozen=True)
class Endpoint:
    model: ServedModel
    prepare: Callable[[bytes], Prepared]
    scheduler: Scheduler
    max_body_bytes: int
    large_bodies: ThreadPoolExecutor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = await Exchange(self, Request(scope, receive), send).run()
        self.scheduler.metrics.responses.labels(int(status)).inc()


class Exchange:
    def __init__(self, endpoint: Endpoint, request: Request, send: Send) -> None:
        self.endpoint = endpoint
        self.request = request
        self.send = send
        self.arrived = time.monotonic()
        self.is_streaming = False
        self.has_left = False
        self.patience: float = STALL_SECONDS
        self.changed = asyncio.Event()  # an answer has grown, or the client has left

    async def run(self) -> int:
        """Returns the status, which for a stream may differ from the one that it began with."""
        try:
            with self.endpoint.scheduler.in_flight():
                prepared = await self._prepare(await self._body())
                await self._answer(prepared)
            return HTTPStatus.OK
        except ClientDisconnect:
            return CLIENT_LEFT
        except ApiError as error:
            return await self._refuse(error)
        except asyncio.CancelledError:  # by a shutdown that waits no longer
            self.patience = LAST_WORDS_SECONDS
            status = HTTPStatus.SERVICE_UNAVAILABLE
            return await self._refuse(ApiError("The server is shutting down.", status=status))
        except Exception as error:  # noqa: BLE001 (logged, and the client gets a 500)
            log_fault("A request", error)
            return await self._refuse(server_fault())

    async def _body(self) -> bytes:
        headers = self.request.headers
        # A web page can post a form or plain text without the browser asking the server first.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            message = "Send the body with `Content-Type: application/json`."
            raise ApiError(message, status=HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        self._check_size(int(headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(STALL_SECONDS):
                async for piece in self.request.stream():
                    body += piece
                    self._check_size(len(body))
        except TimeoutError:
            message = f"The body did not arrive within {STALL_SECONDS} seconds."
            raise ApiError(message, status=HTTPStatus.REQUEST_TIMEOUT) from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (most := self.endpoint.max_body_bytes):
            message = f"The body is over {most:,} bytes. Shorten it, or raise --max-body-mb."
            raise ApiError(message, None, "body_too_large", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    async def _prepare(self, body: bytes) -> Prepared:
        """Tokenizing takes far more memory than its text, so large bodies take turns."""
        threads = self.endpoint.large_bodies if len(body) > LARGE_BODY else None
        return await asyncio.get_running_loop().run_in_executor(
            threads, self.endpoint.prepare, body
        )

    async def _answer(self, prepared: Prepared) -> None:
        scheduler = self.endpoint.scheduler
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self.changed.set)
        generations = scheduler.submit(prepared.requests, wake, self.arrived)
        watcher = asyncio.create_task(self._watch_client())
        try:
            reply = Reply(self.endpoint.model, prepared, generations)
            if prepared.parameters.stream:
                await self._stream(reply)
            else:
                await self._send_whole(reply)
        finally:
            watcher.cancel()
            scheduler.cancel(generations)

    async def _watch_client(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        self.has_left = True
        self.changed.set()

    async def _wait(self) -> None:
        await self.changed.wait()
        self.changed.clear()
        if self.has_left:
            raise ClientDisconnect

    async def _send_whole(self, reply: Reply) -> None:
        while not reply.is_finished:
            await self._wait()
            reply.read()
        await self._respond(json_response(reply.whole()))

    async def _stream(self, reply: Reply) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        self.is_streaming = True
        while not reply.is_finished:
            await self._wait()
            if events := "".join(map(event, reply.chunks())):
                await self._send_events(events)
        await self._send_events("data: [DONE]\n\n", is_last=True)

    async def _refuse(self, error: ApiError) -> int:
        with suppress(ClientDisconnect):
            if self.is_streaming:
                await self._send_events(event(error.body()), is_last=True)
            else:
                await self._respond(json_response(error.body(), error.status))
        return error.status

    async def _respond(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self._send)

    async def _send_events(self, text: str, is_last: bool = False) -> None:
        body = text.encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def _send(self, message: Message) -> None:
        """A client that has stopped reading counts as gone."""
        try:
            async with asyncio.timeout(self.patience):
                await self.send(message)
        except OSError as error:  # a timeout too
            raise ClientDisconnect from error
