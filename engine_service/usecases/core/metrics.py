"""Counts what this replica has seen happen. Sum them over the replicas."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

EVENTS = CollectorRegistry()
_BUCKETS_S = (1, 2, 5, 15, 60, 180, 600, 1800, 3600, 14400)

requests = Counter(
    "engine_service_requests", "Accepted builds: cached, shared or new.", ["target", "source"], registry=EVENTS
)
attempts = Counter("engine_service_attempts", "Attempts that have ended.", ["target", "outcome"], registry=EVENTS)
waiting_requests = Gauge(
    "engine_service_waiting_requests", "Requests that wait for a build or follow its log.", registry=EVENTS
)
queue_wait_s = Histogram(
    "engine_service_queue_wait_seconds",
    "From acceptance to the first claim.",
    ["target"],
    registry=EVENTS,
    buckets=_BUCKETS_S,
)
build_time_s = Histogram(
    "engine_service_build_seconds", "Time of attempts that succeeded.", ["target"], registry=EVENTS, buckets=_BUCKETS_S
)
