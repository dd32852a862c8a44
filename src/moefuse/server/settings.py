"""What the person who runs the server chooses, and the limits that are fixed."""

from dataclasses import dataclass

MOST_CHOICES = 256  # prompts times n, in one request
MOST_ALTERNATIVES = 20  # log-probabilities beside each token
MOST_LOGPROBS = 1 << 20  # in one answer
MOST_LISTED_TOKENS = 1024  # with a bias, or to stop at
MOST_STOPS = 64
LONGEST_STOP = 1024  # characters
BODY_SECONDS = 60  # for a request's body to arrive


@dataclass(frozen=True)
class Settings:
    names: list[str]
    api_key: str | None
    max_body_bytes: int
    max_queued_seqs: int
