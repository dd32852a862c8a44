"""One request, from the first byte of its body to the last of its answer."""

import abc
import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from moefuse.hf.text import Codec
from moefuse.server.anthropic import MessagesBody, MessagesReply
from moefuse.server.broker import Answer, Broker
from moefuse.server.choices import Delta
from moefuse.server.errors import ApiError
from moefuse.server.expectations import expected_of
from moefuse.server.fields import Json
from moefuse.server.jobs import Job, JobMaker, count_choices
from moefuse.server.log import NOTE
from moefuse.server.replies import ChoicesReply, Event, Reply
from moefuse.server.responses import ResponsesBody, ResponsesReply
from moefuse.server.schemas import Body, Common
from moefuse.server.settings import BODY_SECONDS, Settings
from moefuse.server.spelling import Spelling
from moefuse.server.translation import Translated, Translation

# In ASCII, since clients that read by lines also break them at U+2028 and U+0085.
_ENCODER = json.JSONEncoder(separators=(",", ":"))
# Such a body is parsed sooner than another thread would wake up.
_SMALL_BODY, _FEW_OBJECTS = 1 << 14, 16
_LARGE_BODY = 1 << 18
_SCHEMA_WEIGHT = 16  # compiling a schema takes far longer than tokenizing it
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


class Exchange(Response, abc.ABC):
    """Does its work while it is being sent, so that it can drop it once the client has gone."""

    def __init__(self, service: Service, kind: type[Common]) -> None:
        super().__init__()
        self.service, self._kind, self._translation = service, kind, Translation()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            data = await _read(Request(scope, receive), self.service.settings.max_body_bytes)
        except ClientDisconnect:
            return
        self.size = len(data)
        try:
            if self.size <= _SMALL_BODY and data.count(b"{") <= _FEW_OBJECTS:
                body = self._parse(data)
            else:
                body = await self.service.prepare(self.size, self._parse, data)
            self.service.check_name(body.model)
            await _unless_disconnected(self.respond(body, scope, send), receive)
        except ApiError as error:
            raise self._translation.traced(error) from None

    @abc.abstractmethod
    async def respond(self, body: Body, scope: Scope, send: Send) -> None: ...

    def _parse(self, data: bytes) -> Body:
        given = self.given = self._kind.parse(data)
        if isinstance(given, Body):
            return given
        assert isinstance(given, Translated)
        return given.translated(self._translation)


class Answering(Exchange):
    async def respond(self, body: Body, scope: Scope, send: Send) -> None:
        service = self.service
        with service.broker.reserve(count_choices(body)):
            weight = _SCHEMA_WEIGHT if expected_of(body).is_constrained else 1
            with service.broker.engine_loop.announcing():
                job = await service.prepare(self.size * weight, service.jobs.make, body)
            reply = self._reply(job, body.model or service.settings.names[0])
            with contextlib.closing(Answer(service.broker, job, service.codec)) as answer:
                scope[NOTE] = answer
                if body.stream:
                    return await _stream(answer, reply, send)
                whole = [Delta(index) for index in range(len(job.requests))]
                async for delta in answer:
                    whole[delta.index].extend(delta)
            await send_json(lambda: reply.whole(whole, answer.usage), send)

    def _reply(self, job: Job, name: str) -> Reply:
        if isinstance(self.given, ResponsesBody):
            return ResponsesReply(self.given, job, name)
        if isinstance(self.given, MessagesBody):
            return MessagesReply(name)
        return ChoicesReply(job, name, self.service.spelling)


async def send_json(make: Callable[[], Json], send: Send) -> None:
    """Many log-probabilities take long to write. In pieces, other threads get their turns."""
    body = await asyncio.to_thread(lambda: "".join(_ENCODER.iterencode(make())).encode())
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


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


async def _stream(answer: Answer, reply: Reply, send: Send) -> None:
    async def write(events: Iterable[Event], more: bool = True) -> None:
        if (body := "".join(map(_encode, events)).encode()) or not more:
            await send({"type": "http.response.body", "body": body, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for delta in answer:
            await write(reply.events(delta, answer.usage))
        await write(reply.closing(answer.usage), more=False)
    except ApiError as error:
        await write(reply.failure(error), more=False)


def _encode(event: Event) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_ENCODER.encode(event)}\n\n"
