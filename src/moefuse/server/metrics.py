"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily

from moefuse.runtime.engine import Engine

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self, engine: Engine) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"moefuse_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"moefuse_{name}_seconds", meaning, buckets=_SECONDS, registry=registry
            )

        self.refused = counter("errors", "Requests answered with an error, by status", "status")
        self.finished = counter("sequences", "Sequences that have ended, by reason", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that were answered")
        self.answer_tokens = counter("generation_tokens", "Tokens in answers")
        self.first_token = histogram("time_to_first_token", "From submission to the first token")
        self.next_token = histogram("inter_token_latency", "From one token to the next")
        self.whole = histogram("e2e_request_latency", "From submission to the last token")
        books = engine.scheduler
        for name, meaning, read in (
            ("num_requests_running", "Sequences in the batch", lambda: len(books.running)),
            ("num_requests_waiting", "Sequences in the queue", lambda: len(books.waiting)),
            ("kv_cache_usage_ratio", "The cache's share that is taken", lambda: books.cache.usage),
        ):
            Gauge(f"moefuse_{name}", meaning, registry=registry).set_function(read)
        self._books = books
        registry.register(self)

    def collect(self) -> Iterator[CounterMetricFamily]:
        """The counts that the scheduler keeps."""
        books = self._books
        for name, meaning, count in (
            ("num_preemptions", "Times that a sequence gave up its pages", books.preemptions),
            ("prefix_cache_hit_tokens", "Tokens found in the cache", books.cache.shared_tokens),
        ):
            yield CounterMetricFamily(f"moefuse_{name}", meaning, count)
