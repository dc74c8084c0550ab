"""The server's Prometheus metrics. Every label comes from this code or from the model."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from boxps._model.skew.verdict import result_fields
from boxps.errors import StateError
from boxps.serving._http.replies import Reply
from boxps.serving._scorer import Scorer

_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

# For each of the scorer's counters, its metric's name and meaning.
_COUNTERS = {
    "refused": ("refused_exports", "Exports, checkpoints and listings that could not be used."),
    "deltas": ("applied_deltas", "Deltas that were applied."),
    "swaps": ("swaps", "Bases and checkpoints that replaced the model."),
    "predicted_records": ("predicted_records", "Records that were scored, over HTTP or Flight."),
}


class Metrics:
    def __init__(self, scorer: Scorer, name: str) -> None:
        self._registry = registry = CollectorRegistry()
        requests = Counter(
            "boxps_http_requests", "Answered requests.", ["route", "status"], registry=registry
        )
        seconds = Histogram(
            "boxps_http_request_duration_seconds",
            "From the end of a request's head until its reply is sent.",
            ["route"],
            registry=registry,
            buckets=_BUCKETS,
        )
        self._requests = cache(requests.labels)
        self._seconds = cache(seconds.labels)
        registry.register(_ModelCollector(scorer, name))
        ProcessCollector(registry=registry)

    def count(self, route: str, status: int, seconds: float | None = None) -> None:
        self._requests(route, status).inc()
        if seconds is not None:
            self._seconds(route).observe(seconds)

    def reply(self) -> Reply:
        encode, content_type = choose_encoder("")
        return Reply(200, encode(self._registry), ((b"content-type", content_type.encode()),))


class _ModelCollector(Collector):
    def __init__(self, scorer: Scorer, name: str) -> None:
        self._scorer = scorer
        self._name = name

    def collect(self) -> Iterator[Metric]:
        scorer = self._scorer
        info = GaugeMetricFamily("boxps_model_info", "What is served.", labels=["name", "version"])
        info.add_metric([self._name, scorer.version()], 1)
        yield info
        if (saved_at := scorer.saved_at()) is not None:
            age = max(time.time() - saved_at, 0)
            yield GaugeMetricFamily("boxps_model_age_seconds", "Since the version was saved.", age)
        counters = scorer.counters()
        for counter, (name, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(f"boxps_{name}", meaning, counters.get(counter, 0))
        yield GaugeMetricFamily("boxps_faults", "Refusals that still hold.", len(scorer.faults()))
        # A live table cannot be counted during a pass.
        with suppress(StateError):
            keys = GaugeMetricFamily("boxps_keys", "Keys that this task holds.", labels=["table"])
            yield _filled(keys, scorer.key_counts())
        yield from self._of_slots()

    def _of_slots(self) -> Iterator[Metric]:
        slots = self._scorer.slot_counts().items()
        by_slot = ["slot"]
        yield _filled(
            CounterMetricFamily("boxps_slot_keys", "Keys in requests.", labels=by_slot),
            {slot: counts.keys for slot, counts in slots},
        )
        yield _filled(
            CounterMetricFamily("boxps_slot_unknown_keys", "Keys with no row.", labels=by_slot),
            {slot: counts.unknown for slot, counts in slots},
        )
        yield _filled(
            GaugeMetricFamily(
                "boxps_slot_unknown_ratio", "The share of keys with no row so far.", labels=by_slot
            ),
            {slot: counts.unknown / counts.keys for slot, counts in slots if counts.keys},
        )
        verdicts = self._scorer.check_keys()
        shares = result_fields(verdicts)
        gauges = {
            "recent_unknown_ratio": ("That share in the latest requests.", shares["unknown_keys"]),
            "expected_unknown_ratio": ("That share in training.", shares["expected_unknown_keys"]),
            "skewed": (
                "1 if far more keys are unknown than in training, or the slot has gone empty.",
                {slot: float(verdict.problem is not None) for slot, verdict in verdicts.items()},
            ),
        }
        for name, (meaning, values) in gauges.items():
            yield _filled(GaugeMetricFamily(f"boxps_slot_{name}", meaning, labels=by_slot), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
