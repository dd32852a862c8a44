"""Timings beside the machine's floor. Nothing here prints."""

from moefuse.dependencies import require

require("torch")
