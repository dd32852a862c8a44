"""The routes."""

import time
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from moefuse.server import anthropic
from moefuse.server.access import guard
from moefuse.server.counting import Counting, TokenizeBody, Tokenizing
from moefuse.server.errors import ApiError
from moefuse.server.exchange import Answering, Service
from moefuse.server.responses import ResponsesBody
from moefuse.server.schemas import ChatBody, CompletionBody


def make_app(service: Service) -> FastAPI:
    app, broker = FastAPI(openapi_url=None), service.broker
    app.include_router(_openai_routes(service))

    @app.post(anthropic.ROUTE)
    async def messages() -> Response:
        return Answering(service, anthropic.MessagesBody)

    @app.post(f"{anthropic.ROUTE}/count_tokens")
    async def count_tokens() -> Response:
        return Counting(service, anthropic.MessagesBody)

    @app.post("/tokenize")
    async def tokenize() -> Response:
        return Tokenizing(service, TokenizeBody)

    @app.get("/health")
    async def health() -> Response:
        broker.check_alive()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(broker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def refuse(request: Request, error: ApiError) -> Response:
        broker.metrics.refused.labels(error.status).inc()
        is_anthropics = request.scope["path"].startswith(anthropic.ROUTE)
        return error.response(anthropic.error_body(error) if is_anthropics else None)

    async def handle(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.scope['path']}"
            error = ApiError(message, status=error.status_code)
        if not isinstance(error, ApiError):
            error = ApiError("the server failed; its log has more", status=500)
        return refuse(request, error)

    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, handle)
    guard(app, service.settings.access, refuse)
    return app


def _openai_routes(service: Service) -> APIRouter:
    settings, started = service.settings, int(time.time())

    def card(name: str) -> dict[str, Any]:
        standard = {"id": name, "object": "model", "created": started, "owned_by": "moefuse"}
        return standard | {"max_model_len": service.broker.engine.sizes.max_model_len}

    routes = APIRouter(prefix="/v1")

    @routes.post("/completions")
    async def completions() -> Response:
        return Answering(service, CompletionBody)

    @routes.post("/chat/completions")
    async def chat() -> Response:
        return Answering(service, ChatBody)

    @routes.post("/responses")
    async def responses() -> Response:
        return Answering(service, ResponsesBody)

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(card, settings.names))}

    @routes.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_name(name)
        return card(name or settings.names[0])

    return routes
