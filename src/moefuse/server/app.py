"""The routes."""

import hashlib
import hmac
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from moefuse.server.errors import ApiError
from moefuse.server.exchange import Exchange, Service
from moefuse.server.schemas import ChatBody, CompletionBody


def make_app(service: Service) -> FastAPI:
    app, broker = FastAPI(openapi_url=None), service.broker
    app.include_router(_openai_routes(service))

    @app.get("/health")
    async def health() -> Response:
        broker.check_alive()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(broker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.url.path}"
            error = ApiError(message, status=error.status_code)
        if not isinstance(error, ApiError):
            error = ApiError("the server failed; its log has more", status=500)
        broker.metrics.refused.labels(error.status).inc()
        return error.response()

    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, refuse)
    return app


def _openai_routes(service: Service) -> APIRouter:
    settings, started = service.settings, int(time.time())

    async def authorize(request: Request) -> None:
        if settings.api_key is not None and not _has_key(request, settings.api_key):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    def card(name: str) -> dict[str, Any]:
        standard = {"id": name, "object": "model", "created": started, "owned_by": "moefuse"}
        return standard | {"max_model_len": service.broker.engine.plan.max_model_len}

    routes = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])

    @routes.post("/completions")
    async def completions() -> Response:
        return Exchange(service, CompletionBody)

    @routes.post("/chat/completions")
    async def chat() -> Response:
        return Exchange(service, ChatBody)

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(card, settings.names))}

    @routes.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_name(name)
        return card(name or settings.names[0])

    return routes


def _has_key(request: Request, key: str) -> bool:
    """Digests are compared, so that the time does not show the key's length either."""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    digests = (hashlib.sha256(each).digest() for each in (given.encode("latin-1"), key.encode()))
    return hmac.compare_digest(*digests) and scheme.lower() == "bearer"
