"""An OpenAI-compatible HTTP server in front of the engine."""

from moefuse.dependencies import require

require("fastapi", "uvicorn", "prometheus_client")

from moefuse.server.access import Access, is_loopback  # noqa: E402
from moefuse.server.running import bind, run  # noqa: E402
from moefuse.server.settings import Settings  # noqa: E402

__all__ = ["Access", "Settings", "bind", "is_loopback", "run"]
