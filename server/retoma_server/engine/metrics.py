"""The server's Prometheus metrics. No label takes its values from users."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.commit_seconds = Histogram(
            "retoma_commit_seconds", "Time of one group commit", buckets=_SECONDS, registry=registry
        )
        self.decisions = Counter("retoma_decisions", "Commands decided", registry=registry)
        self.conflicts = Counter(
            "retoma_conflicts", "Runs whose version check failed", registry=registry
        )
        self.oldest_transaction = Gauge(
            "retoma_oldest_transaction_seconds",
            "Age of the database's oldest open transaction, which holds back vacuum",
            registry=registry,
        )
        self.runs_started = Counter("retoma_runs_started", "Runs started", registry=registry)
        self.runs_ended = Counter(
            "retoma_runs_ended", "Runs ended, by status", ["status"], registry=registry
        )
