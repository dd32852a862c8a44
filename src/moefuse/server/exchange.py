"""One completion request, from the first byte of its body to the last of its answer."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from moefuse.hf.text import Codec
from moefuse.server.broker import Answer, Broker
from moefuse.server.choices import Delta
from moefuse.server.errors import ApiError
from moefuse.server.jobs import JobMaker, count_choices
from moefuse.server.replies import Reply
from moefuse.server.schemas import Body, StreamOptions
from moefuse.server.settings import BODY_SECONDS, Settings
from moefuse.server.spelling import Spelling

# In ASCII, since clients that read by lines also break them at U+2028 and U+0085.
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_LARGE_BODY = 1 << 18
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
Given = TypeVar("Given")
Made = TypeVar("Made")


@dataclass(frozen=True)
class Service:
    settings: Settings
    broker: Broker
    jobs: JobMaker
    codec: Codec
    spelling: Spelling
    _slow_lane: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))

    async def prepare(self, size: int, work: Callable[[Given], Made], given: Given) -> Made:
        """Off the event loop. Large bodies take turns, so they cannot fill the threads of all."""
        lane = self._slow_lane if size > _LARGE_BODY else None
        return await asyncio.get_running_loop().run_in_executor(lane, work, given)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.settings.names:
            message = f"the model {name!r} is not served here; {self.settings.names[0]!r} is"
            raise ApiError(message, "model", status=404, code="model_not_found")


class Exchange(Response):
    """Does its work while it is being sent, and drops it as soon as the client has gone."""

    def __init__(self, service: Service, kind: type[Body]) -> None:
        super().__init__()
        self._service, self._kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            data = await _read(Request(scope, receive), self._service.settings.max_body_bytes)
        except ClientDisconnect:
            return
        self._size = len(data)
        body = await self._service.prepare(self._size, self._kind.parse, data)
        self._service.check_name(body.model)
        with self._service.broker.reserve(count_choices(body)):
            await _unless_disconnected(self._answer(body, scope, receive, send), receive)

    async def _answer(self, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        job = await service.prepare(self._size, service.jobs.make, body)
        reply = Reply(job, body.model or service.settings.names[0], service.spelling)
        with contextlib.closing(Answer(service.broker, job, service.codec)) as answer:
            if body.stream:
                return await _stream(answer, reply, body.stream_options or StreamOptions(), send)
            whole = [Delta(index) for index in range(len(job.requests))]
            async for delta in answer:
                whole[delta.index].extend(delta)
        # Many log-probabilities take long to write. In pieces, other threads get their turns.
        content = await asyncio.to_thread(
            lambda: "".join(_ENCODER.iterencode(reply.of(whole, answer.tokens)))
        )
        await Response(content, media_type="application/json")(scope, receive, send)


async def _read(request: Request, limit: int) -> bytes:
    too_large = ApiError(f"the body is larger than the limit of {limit} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > limit:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"the body did not arrive in {BODY_SECONDS} seconds", status=408) from None
    return bytes(data)


async def _unless_disconnected(
    work: Awaitable[None], receive: Callable[[], Awaitable[Any]]
) -> None:
    """Once the body is read, the only message left to receive is the disconnection."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        gone.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await working


async def _stream(answer: Answer, reply: Reply, options: StreamOptions, send: Send) -> None:
    async def event(data: str, more: bool = True) -> None:
        body = f"data: {data}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for delta in answer:
            if delta.is_first or delta.text or delta.scored or delta.finish_reason:
                answered = answer.tokens if options.continuous_usage_stats else None
                await event(_ENCODER.encode(reply.of([delta], answered)))
        if options.include_usage:
            await event(_ENCODER.encode(reply.of([], answer.tokens)))
    except ApiError as error:
        await event(_ENCODER.encode(error.body))
    await event("[DONE]", more=False)
