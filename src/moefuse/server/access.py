"""Who may use the server: by the name that they call it, their web origin, and their key."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from moefuse.server.errors import ApiError

_ANY = "*"
_HOST = r"(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?::\d+)?"
_ORIGIN = rf"[a-z][a-z0-9+.-]*://{_HOST}"
_USUAL_PORT = r"^(http://.*):80$|^(https://.*):443$"  # which browsers leave out
_Refuse = Callable[[Request, ApiError], Response]


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: frozenset[str] = frozenset()
    hosts: frozenset[str] = frozenset()  # besides loopback's own names

    @classmethod
    def from_flags(
        cls, api_key: str | None, origins: list[str], hosts: list[str], host: str, address: str
    ) -> "Access":
        """`host` is the name that the server was told to listen on, and `address` what it meant."""
        named = _parsed("--allowed-hosts", hosts, _HOST, "llm.example.com")
        names = {match["host"] if match else _ANY for match in named}
        # Other machines have names for this one that it cannot know.
        names.add(host.lower() if names or is_loopback(address) else _ANY)
        pages = _parsed("--allowed-origins", origins, _ORIGIN, "http://localhost:3000")
        sites = (re.sub(_USUAL_PORT, r"\1\2", match[0]) if match else _ANY for match in pages)
        return cls(api_key, frozenset(sites), frozenset(names))

    def check_site(self, request: Request) -> None:
        """A web page can reach loopback from its own origin, or by pointing its name there."""
        given, origin = (request.headers.get(name, "").lower() for name in ("host", "origin"))
        host = match["host"] if (match := re.fullmatch(_HOST, given)) else given
        is_ours = host in self.hosts or is_loopback(host)
        if given and not is_ours and _ANY not in self.hosts:
            message = f"the host {host!r} is not served here; name it in --allowed-hosts"
            raise ApiError(message, status=403, code="host_not_allowed")
        is_same = is_ours and origin.partition("://")[2] == given
        if origin and not is_same and self.origins.isdisjoint({origin, _ANY}):
            message = f"pages from {origin!r} may not call; name it in --allowed-origins"
            raise ApiError(message, status=403, code="origin_not_allowed")

    def check_key(self, request: Request) -> None:
        """Digests are compared, so that the time does not show the key's length either."""
        if self.api_key is None or request.scope["path"] == "/health":
            return
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = bearer * (scheme.lower() == "bearer"), request.headers.get("x-api-key", "")
        ours = hashlib.sha256(self.api_key.encode(errors="surrogateescape")).digest()
        theirs = (hashlib.sha256(each.encode("latin-1")).digest() for each in given)
        if not any(hmac.compare_digest(ours, each) for each in theirs):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")


def guard(app: FastAPI, access: Access, refuse: _Refuse) -> None:
    """Ahead of routing, so that no route can be left open. The last added runs first."""
    app.add_middleware(_Check, check=access.check_key, refuse=refuse)
    if access.origins:  # a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=sorted(access.origins),
            allow_methods=["GET", "POST"],
            allow_headers=[_ANY],
        )
    app.add_middleware(_Check, check=access.check_site, refuse=refuse)


@dataclass(frozen=True)
class _Check:
    app: ASGIApp
    check: Callable[[Request], None]
    refuse: _Refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        try:
            self.check(Request(scope))
        except ApiError as error:
            answer = self.refuse(Request(scope), error)
        await answer(scope, receive, send)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.removesuffix(".").rpartition(".")[2] == "localhost"


def _parsed(
    flag: str, values: Iterable[str], pattern: str, example: str
) -> list[re.Match[str] | None]:
    """None stands for any."""
    matches = []
    for value in (each.strip() for listed in values for each in listed.split(",")):
        match = re.fullmatch(pattern, value.lower().removesuffix("/"))
        if match is None and value != _ANY:
            raise ValueError(f"{flag} takes the likes of {example}, or {_ANY}, not {value!r}")
        matches.append(match)
    return matches
