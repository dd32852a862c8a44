"""Greedy decoding on a GPU, where each token is one replay of a CUDA graph."""

from moefuse.runtime.graph.loop import GraphLoop, StepMismatch, obstacle

__all__ = ["GraphLoop", "StepMismatch", "obstacle"]
