"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

_DURATION_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "sonant_requests", "Completed requests and streams.", ["route", "status"], registry=registry
        )
        self.request_duration = Histogram(
            "sonant_request_duration_seconds",
            "Time from the request's headers to the end of the response.",
            ["route"],
            buckets=_DURATION_BUCKETS_S,
            registry=registry,
        )
        self.active_requests = Gauge(
            "sonant_active_requests", "Transcription requests and streams in progress.", registry=registry
        )
        self.audio = Counter("sonant_audio_seconds", "Audio read for transcription.", registry=registry)
        self.queued_chunks = Gauge(
            "sonant_queued_chunks", "Chunks that wait for an inference worker.", registry=registry
        )
        self.batch_size = Histogram(
            "sonant_batch_size", "Chunks per batch.", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        self.model = Info("sonant_model", "The model that new requests use.", registry=registry)
        self.model_update_failures = Counter(
            "sonant_model_update_failures", "Failed registry polls and model loads.", registry=registry
        )
