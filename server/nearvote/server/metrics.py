"""What the server tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
_SIZES = tuple(2**power for power in range(13))


class Metrics:
    """One server's metrics. No label takes its value from a caller, so their number is bounded."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.calls = Counter("nearvote_calls", "Calls, and messages on streams.", ["method"], registry=registry)
        self.errors = Counter("nearvote_errors", "Calls that failed.", ["reason"], registry=registry)
        self.queue_seconds = Histogram(
            "nearvote_queue_seconds", "A request's wait for the engine.", buckets=_SECONDS, registry=registry
        )
        self.prepare_seconds = Histogram(
            "nearvote_prepare_seconds", "The time to decode and encode one batch.", buckets=_SECONDS, registry=registry
        )
        self.search_seconds = Histogram(
            "nearvote_search_seconds", "The engine's time for one batch.", buckets=_SECONDS, registry=registry
        )
        self.batch_size = Histogram(
            "nearvote_batch_size", "The queries in one of the engine's batches.", buckets=_SIZES, registry=registry
        )
        self.queued_calls = Gauge("nearvote_queued_calls", "Requests admitted and unanswered.", registry=registry)
        self.queued_bytes = Gauge("nearvote_queued_bytes", "Uploads, requests and unsent replies.", registry=registry)
        self.index = Info("nearvote_index", "The version that is served.", ["index"], registry=registry)
        self.reloads = Counter("nearvote_reloads", "Replacements tried.", ["index", "result"], registry=registry)
