"""Refusals and failures, in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 1000
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        # It may quote the client, at any length and with what is not text.
        message = message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
        super().__init__(message)
        self.param, self.status, self.code = param, status, code
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def response(self, body: dict[str, Any] | None = None) -> JSONResponse:
        return JSONResponse(body or self.body, self.status, _HEADERS.get(self.status))
