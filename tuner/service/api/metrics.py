"""Prometheus metrics. No label takes its value from a request or a record, so the series are few."""

from collections.abc import Iterable, Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from veritune.storage.partitions import kind_of
from veritune.storage.records import FACTS
from veritune.storage.stores.base import Row

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_METHODS = ("GET", "HEAD", "POST", "PUT")
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5, 30)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "veritune_http_requests", "Requests answered.", ["method", "route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "veritune_http_request_duration_seconds",
            "The time to answer a request.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        lookups = Counter("veritune_lookups", "Best-config lookups.", ["result"], registry=registry)
        self.hits, self.misses = lookups.labels("hit"), lookups.labels("miss")
        self._records = Counter(
            "veritune_records_received", "Records that writes carried.", ["kind"], registry=registry
        )
        self._up = Gauge("veritune_database_up", "Whether the database answers.", registry=registry)
        self._jobs = Gauge("veritune_jobs", "Jobs in the queue.", ["status"], registry=registry)
        self._workers = Gauge("veritune_workers", "Workers that are there.", ["state"], registry=registry)
        self._series: dict[tuple[str, str, int], tuple[Counter, Histogram]] = {}

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        key = (method if method in _METHODS else "other", route, status)
        if key not in self._series:  # `labels` takes longer than the counting does.
            self._series[key] = self._requests.labels(*key), self._seconds.labels(route)
        requests, durations = self._series[key]
        requests.inc()
        durations.observe(seconds)

    def count_records(self, rows: Iterable[Row]) -> None:
        kinds = [kind_of(row.partition) for row in rows]
        for kind in FACTS:
            self._records.labels(kind).inc(kinds.count(kind))

    def text(self, is_up: bool, jobs: Mapping[str, int], workers: Mapping[str, int]) -> bytes:
        self._up.set(is_up)
        for gauge, counts in ((self._jobs, jobs), (self._workers, workers)):
            gauge.clear()
            for label, count in counts.items():
                gauge.labels(label).set(count)
        return generate_latest(self._registry)
