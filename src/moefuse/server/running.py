"""The engine's thread, and an orderly end."""

import asyncio
import gc
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

import uvicorn

from moefuse import progress
from moefuse.hf.text import Codec
from moefuse.runtime.engine import Engine
from moefuse.server.app import make_app
from moefuse.server.broker import Broker
from moefuse.server.connection import Connection
from moefuse.server.exchange import Service
from moefuse.server.jobs import JobMaker
from moefuse.server.listening import BACKLOG, listen
from moefuse.server.log import Logged
from moefuse.server.settings import Settings
from moefuse.server.spelling import Spelling

# Longer than clients keep an idle connection, or they might send on one that is closing.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: Any) -> None:
        """uvicorn's own would raise the signal again at the end, as if it had been fatal."""
        self.should_exit = True


def run(
    engine: Engine,
    codec: Codec,
    settings: Settings,
    listener: socket.socket,
    announce: Callable[[str], None],
) -> None:
    """Serve until SIGTERM, and then until the requests in hand are answered."""
    with progress.stage("Starting the server"):
        server, broker = make_server(engine, codec, settings)
    signal.signal(signal.SIGTERM, server.handle_exit)  # before and after uvicorn listens, too
    gc.freeze()  # a full collection over the model's objects would stall every stream
    announce(listen(listener))
    try:
        asyncio.run(serve(server, broker, listener))
    finally:
        gc.unfreeze()  # or extension modules report leaks at exit


def make_server(engine: Engine, codec: Codec, settings: Settings) -> tuple[uvicorn.Server, Broker]:
    jobs = JobMaker(codec, engine)
    broker = Broker(engine, settings.max_queued_seqs)
    service = Service(settings, broker, jobs, codec, Spelling(codec.tokenizer))
    config = uvicorn.Config(
        Logged(make_app(service), settings.log),
        http=Connection,
        log_level="warning",
        lifespan="off",
        ws="none",
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    return _Server(config), broker


async def serve(server: uvicorn.Server, broker: Broker, listener: socket.socket) -> None:
    """If the engine fails, every open request is told so, and the error is raised."""
    loop, failures = asyncio.get_running_loop(), []

    def work() -> None:
        try:
            broker.engine_loop.run(
                lambda updates: loop.call_soon_threadsafe(broker.deliver, updates)
            )
        except Exception as error:
            failures.append(error)
            loop.call_soon_threadsafe(broker.fail_all)
            server.should_exit = True

    thread = threading.Thread(target=work, name="engine")
    thread.start()
    try:
        await server.serve([listener])
    finally:
        broker.engine_loop.stop()
        await asyncio.to_thread(thread.join)
    if failures:
        raise failures[0]
