"""One line for each request. It holds none of the request's text."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

NOTE = "moefuse.note"  # in the scope: what a route adds to the line
_LONGEST_PATH = 100


@dataclass(frozen=True)
class Logged:
    app: ASGIApp
    write: Callable[[str], object]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), "abandoned"

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, watch)
        finally:
            client, _ = scope.get("client") or ("-", 0)
            request = f"{client} {scope['method']} {scope['path'][:_LONGEST_PATH]}"
            seconds, note = time.perf_counter() - start, scope.get(NOTE)
            with contextlib.suppress(OSError):  # whoever read the log may have gone
                self.write(f"{request} {status} {seconds:.3f} s" + (f"; {note}" if note else ""))
