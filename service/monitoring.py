"""Prometheus metrics: this process's requests, and the queue and workers from SQL."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import func, select

from kan_store import workers
from kan_store.database import Database
from kan_store.queue import QUEUES
from kan_store.tables import Run, Worker, utc_now

_LATENCY_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)


class Monitor(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._requests = Histogram(
            "kansmith_request_seconds",
            "Time to answer a request.",
            ("method", "route", "status"),
            buckets=_LATENCY_BUCKETS,
            registry=self.registry,
        )

    def observe_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, status).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        by_status = select(Run.status, Run.device, func.count()).group_by(Run.status, Run.device)
        with self._database.read() as session:
            counts = session.execute(by_status).all()
            oldest = session.scalar(select(func.min(Run.created_at)).where(Run.status == "queued"))
            live_workers: list[Worker] = list(session.scalars(workers.select_live_workers()))
        runs = GaugeMetricFamily("kansmith_runs", "Stored runs.", labels=("status", "device"))
        for status, device, count in counts:
            runs.add_metric((status, device), count)
        slots = GaugeMetricFamily("kansmith_slots", "Slots of live workers.", labels=("device",))
        for device in QUEUES:
            slots.add_metric((device,), sum(w.slots for w in live_workers if w.device == device))
        queue_seconds = (utc_now() - oldest).total_seconds() if oldest else 0
        yield runs
        yield slots
        yield GaugeMetricFamily(
            "kansmith_queue_seconds", "Age of the oldest queued run.", queue_seconds
        )
