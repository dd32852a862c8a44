"""One model on several ranks. Every rank makes the same calls, and gets the same logits."""

from moefuse.distributed.group import share

__all__ = ["share"]
