"""What the person who runs the server chooses, and the limits that are fixed."""

from collections.abc import Callable
from dataclasses import dataclass

from moefuse.server.access import Access

MOST_CHOICES = 256  # prompts times n, in one request
MOST_ALTERNATIVES = 20  # log-probabilities beside each token
MOST_LOGPROBS = 1 << 20  # in one answer
MOST_LISTED_TOKENS = 1024  # with a bias, or to stop at
MOST_CONTAINERS = 1 << 15  # arrays and objects in a body
MOST_TOOLS = 512
MOST_COUNTED = 1 << 20  # tokens of a prompt that is only tokenized
MOST_STOPS = 64
LONGEST_STOP = 1024  # characters
BODY_SECONDS = 60  # for a request's body to arrive
READER_SECONDS = 30  # for a client to take any of what waits for it


@dataclass(frozen=True)
class Settings:
    names: list[str]
    access: Access
    max_body_bytes: int
    max_queued_seqs: int
    log: Callable[[str], object]  # takes a line for each request
