"""An HTTP connection that is dropped when its client stops reading."""

import asyncio
import contextlib
import socket
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from moefuse.server import settings

_UNSENT_BYTES = 1 << 14
_LOOKS = 30  # in the time that a client has


class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """uvicorn would wait for it for ever, and at SIGTERM too. Dropping it cancels its request."""

    _look: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # writing is paused whenever a byte has to wait
        # Or the kernel would take megabytes, which is many minutes of a stream.
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            option = socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT
            with contextlib.suppress(OSError):  # the client may have gone already
                transport.get_extra_info("socket").setsockopt(*option, _UNSENT_BYTES)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch(self.transport.get_write_buffer_size(), 0)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_watching()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_watching()

    def _watch(self, waited: int, idle_looks: int) -> None:
        waiting = self.transport.get_write_buffer_size()
        idle_looks = 0 if waiting < waited else idle_looks + 1
        if idle_looks > _LOOKS:
            return self.transport.abort()
        pause = settings.READER_SECONDS / _LOOKS
        self._look = self.loop.call_later(pause, self._watch, waiting, idle_looks)

    def _stop_watching(self) -> None:
        if self._look is not None:
            self._look.cancel()
