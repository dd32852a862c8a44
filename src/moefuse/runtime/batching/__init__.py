"""Continuous batching: transformers' scheduler and pages, around steps and a sampler of our own."""

from moefuse.runtime.batching.engine import Engine
from moefuse.runtime.batching.planning import Plan
from moefuse.runtime.batching.requests import (
    Failure,
    Limits,
    Request,
    Sampling,
    Score,
    Token,
    Update,
)

__all__ = ["Engine", "Failure", "Limits", "Plan", "Request", "Sampling", "Score", "Token", "Update"]
