"""An HTTP server with OpenAI's and Anthropic's APIs, in front of the engine.

The names here need no torch, so that bad flags fail at once. `running` has the server itself.
"""

from moefuse.dependencies import require

require("fastapi", "uvicorn", "prometheus_client", "llguidance")

from moefuse.server.access import Access, is_loopback  # noqa: E402
from moefuse.server.listening import bind  # noqa: E402
from moefuse.server.settings import Settings  # noqa: E402

__all__ = ["Access", "Settings", "bind", "is_loopback"]
