"""Defines a worker's Prometheus metrics. The only label from users is an activity's name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from retoma._shared.errors import InvalidArgument

_SECONDS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 30, 120, 600)


class WorkerMetrics:
    """Counts a worker's attempts, turns and replays, and serves the figures over HTTP."""

    def __init__(self, concurrency: int) -> None:
        import prometheus_client as prometheus

        registry = self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._attempts = prometheus.Histogram(
            "retoma_worker_attempt_seconds",
            "Attempts that ended, by activity and by outcome: succeeded, failed or interrupted",
            ["activity", "outcome"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._turns = prometheus.Counter(
            "retoma_worker_turns", "Turns, accepted or refused", ["outcome"], registry=registry
        )
        self.replays = prometheus.Counter(
            "retoma_worker_replays", "Runs rebuilt from their history", registry=registry
        )
        self._running = prometheus.Gauge(
            "retoma_worker_running", "Attempts running", registry=registry
        )
        self._cached = prometheus.Gauge(
            "retoma_worker_cached_runs", "Runs held in memory", registry=registry
        )
        slots = prometheus.Gauge("retoma_worker_slots", "Its concurrency", registry=registry)
        slots.set(concurrency)

    def watch(self, running: Callable[[], int], cached: Callable[[], int]) -> None:
        self._running.set_function(running)
        self._cached.set_function(cached)

    def attempt_ended(self, activity: str, outcome: str, seconds: float) -> None:
        self._attempts.labels(activity, outcome).observe(seconds)

    def turn_ended(self, accepted: bool) -> None:
        self._turns.labels("accepted" if accepted else "refused").inc()

    @contextmanager
    def served_on(self, address: str) -> Iterator[None]:
        from prometheus_client import start_http_server

        host, _, port = address.rpartition(":")
        try:
            server, _ = start_http_server(
                int(port), host.strip("[]") or "127.0.0.1", self._registry
            )
        except (ValueError, OverflowError, OSError) as error:
            raise InvalidArgument(
                f"metrics cannot be served on {address!r} ({error}): give a free PORT or HOST:PORT"
            ) from None
        try:
            yield
        finally:
            server.shutdown()
            server.server_close()
