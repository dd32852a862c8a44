"""Experts in host memory, behind a cache on the GPU."""

from moefuse.offload.experts import (
    OffloadedExperts,
    attach_cache,
    cache_of,
    check_backends,
    host_backend,
)

__all__ = ["OffloadedExperts", "attach_cache", "cache_of", "check_backends", "host_backend"]
