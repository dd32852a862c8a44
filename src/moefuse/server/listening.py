"""The server's socket. Its port is claimed before a model is loaded, and opened afterwards."""

import contextlib
import socket
from collections.abc import Iterator

BACKLOG = 2048


def bind(host: str, port: int) -> socket.socket:
    with _naming(host, port), contextlib.ExitStack() as unless_bound:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = unless_bound.enter_context(socket.socket(family, kind, protocol))
        try:
            listener.bind(address)  # with reuse, another server could bind too while this one loads
        except OSError:
            _allow_reuse(listener)  # an earlier server's connections may linger
            listener.bind(address)
        unless_bound.pop_all()
    return listener


def listen(listener: socket.socket) -> str:
    """Gives the URL."""
    host, port = listener.getsockname()[:2]
    _allow_reuse(listener)  # or this server's connections would keep the next one out
    with _naming(host, port):
        listener.listen(BACKLOG)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _allow_reuse(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


@contextlib.contextmanager
def _naming(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        problem = getattr(error, "strerror", "that is no host's name")
        raise OSError(f"cannot listen on {host} port {port}: {problem}") from None
