"""Continuous batching: transformers' scheduler and pages, around steps and a sampler of our own."""

from moefuse.engines.batching.engine import Engine
from moefuse.engines.batching.planning import Plan
from moefuse.engines.batching.requests import (
    Failure,
    Limits,
    Request,
    Sampling,
    Score,
    Token,
    Update,
)

__all__ = ["Engine", "Failure", "Limits", "Plan", "Request", "Sampling", "Score", "Token", "Update"]
