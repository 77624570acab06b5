"""The `structgen:*` metrics. `prometheus_client` puts them on vLLM's `/metrics`, and with
several API servers it adds up their counts.
"""

from functools import cache
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from structgen.vllm.attachment import KINDS
from structgen.vllm.messages import Tally

_COMPILE_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
_MASK_BUCKETS = (0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)


class _Metrics:
    model_name = ""

    def __init__(self) -> None:
        def counter(name: str, summary: str, *labels: str) -> Counter:
            return Counter(f"structgen:{name}", summary, ("model_name", *labels))

        self.requests = counter("requests", "Constrained requests that ended.", "kind", "outcome")
        self.refusals = counter("refusals", "Requests whose constraint was refused.", "kind")
        self.steered = counter("steered_outputs", "Outputs that close_on_limit steered.")
        self.warned = counter("warned_replies", "Replies that name what was not enforced.")
        self.sat_out = counter("steps_sat_out", "Steps that requests sat out for a late mask.")
        self.hits = counter("cache_hits", "Grammars and masks that were looked up.", "cache")
        self.misses = counter("cache_misses", "Grammars and masks that were computed.", "cache")
        self.compile_seconds = Histogram(
            "structgen:compile_seconds",
            "How long a request waited for a grammar that was not in the cache.",
            ("model_name",),
            buckets=_COMPILE_BUCKETS,
        )
        self.mask_seconds = Histogram(
            "structgen:mask_seconds",
            "The time that a step spent on the masks of all its requests.",
            ("model_name",),
            buckets=_MASK_BUCKETS,
        )
        self.cache_bytes = Gauge(
            "structgen:cache_bytes",
            "What an engine's caches hold.",
            ("model_name", "engine", "cache"),
            multiprocess_mode="mostrecent",
        )


_metrics = cache(_Metrics)


def start(config: Any) -> None:
    """Made now and not on import: vLLM chooses between one process and several only by then."""
    metrics = _metrics()
    metrics.model_name = name = str(config.model_config.served_model_name)
    # A series that starts at zero shows its first event as an increase.
    for metric in (
        metrics.steered,
        metrics.warned,
        metrics.sat_out,
        metrics.compile_seconds,
        metrics.mask_seconds,
    ):
        metric.labels(name)
    for kind in KINDS:
        metrics.refusals.labels(name, kind)


def count_refusal(structured: Any) -> None:
    kinds = (kind for kind in KINDS if getattr(structured, kind) is not None)
    count(next(kinds, "json"), "refused")


def count_warned() -> None:
    metrics = _metrics()
    metrics.warned.labels(metrics.model_name).inc()


def count(kind: str, outcome: str) -> None:
    metrics = _metrics()
    metrics.requests.labels(metrics.model_name, kind, outcome).inc()
    if outcome == "refused":
        metrics.refusals.labels(metrics.model_name, kind).inc()
    elif outcome == "steered":
        metrics.steered.labels(metrics.model_name).inc()


def add(tally: Tally) -> None:
    metrics = _metrics()
    name = metrics.model_name
    for kind, outcome in tally.ended:
        count(kind, outcome)
    for histogram, samples in (
        (metrics.compile_seconds.labels(name), tally.compile_seconds),
        (metrics.mask_seconds.labels(name), tally.mask_seconds),
    ):
        for seconds in samples:
            histogram.observe(seconds)
    metrics.sat_out.labels(name).inc(tally.steps_sat_out)
    for which, size in tally.cache_bytes.items():
        metrics.hits.labels(name, which).inc(tally.cache_hits[which])
        metrics.misses.labels(name, which).inc(tally.cache_misses[which])
        metrics.cache_bytes.labels(name, str(tally.engine), which).set(size)
