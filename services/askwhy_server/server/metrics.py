"""Every Prometheus metric. Labels come from fixed sets or configured names, never user text."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from askwhy.v1.attack_pb2 import AttackResult
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Traffic
from askwhy_server.attack.runner import AttackObserver
from askwhy_server.attribution.observer import AttributionObserver
from askwhy_server.attribution.support import Support
from askwhy_server.logs import log
from askwhy_server.request_context import get_request_context, get_traffic_label

_SECONDS_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_RATIO_BUCKETS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
_COUNT_BUCKETS = (6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
_ERROR_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5)
_NATS_BUCKETS = (-4, -1, 0, 1, 2, 3, 6, 8, 12, 16, 24, 32, 64, 128)
_PROBABILITY_BUCKETS = (1e-24, 1e-16, 1e-12, 1e-9, 1e-6, 1e-4, 0.001, 0.01, 0.1, 0.25, 0.5, 0.9, 1)


class Metrics(AttributionObserver, AttackObserver):
    """One server's metrics, in a separate registry from Prometheus's global one."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="askwhy", registry=self.registry)
        counter = partial(Counter, namespace="askwhy", registry=self.registry)
        gauge = partial(Gauge, namespace="askwhy", registry=self.registry)
        histogram = partial(Histogram, namespace="askwhy", registry=self.registry)
        seconds_histogram = partial(histogram, buckets=_SECONDS_BUCKETS)
        ratio_histogram = partial(histogram, buckets=_RATIO_BUCKETS)
        count_histogram = partial(histogram, buckets=_COUNT_BUCKETS)
        error_histogram = partial(histogram, buckets=_ERROR_BUCKETS)

        self.requests = counter("requests", "Completed requests.", ["method", "code"])
        self.request_seconds = seconds_histogram("request_seconds", "Request latency.", ["method"])
        self.active_requests = gauge("active_requests", "Requests in flight.")
        self.serving = gauge("serving", "1 while the health status is SERVING.")

        self.queued_rows = gauge("queued_rows", "Rows waiting for the device.")
        self.rows = counter("rows", "Rows executed by the network.", ["model"])
        self.batch_fill = ratio_histogram("batch_fill", "Fraction of the token budget.", ["model"])
        self.batch_seconds = seconds_histogram("batch_seconds", "Batch execution time.", ["model"])

        self.cache = counter("cache_lookups", "By result: hit, miss or shared.", ["result"])
        self.cache_errors = counter("cache_errors", "Failed Redis commands and corrupt values.")
        self.integrals = counter("integrals", "Computed explanations.", ["model", "converged"])
        self.evaluations = count_histogram("evaluations", "Evaluations per integral.", ["model"])
        self.error_estimate = error_histogram("error_estimate", "Integration error.", ["model"])
        self.trust = ratio_histogram("trust", "Trust signals.", ["model", "traffic", "signal"])

        self.answers = counter("answers", "Watched answers, by support.", ["model", "supported"])
        self.source_relevance = ratio_histogram(
            "source_relevance", "The question's terms in the answer's sources.", ["model"]
        )
        self.context_log_ratio = histogram(
            "context_log_ratio", "The context's effect, in nats.", ["model"], buckets=_NATS_BUCKETS
        )
        self.answer_probability = histogram(
            "answer_probability",
            "The answer's probability.",
            ["model"],
            buckets=_PROBABILITY_BUCKETS,
        )

        attack_labels = ["model", "traffic", "attack", "outcome"]
        self.attacks = counter("attacks", "By outcome: broke, held or skipped.", attack_labels)
        self.attack_queries = counter("attack_queries", "Distinct perturbed inputs.", ["model"])

    def record_cache_lookup(self, result: str) -> None:
        self.cache.labels(result).inc()

    def record_cache_error(self) -> None:
        self.cache_errors.inc()

    def record_integral(self, explanation: Explanation) -> None:
        self.integrals.labels(explanation.model, str(explanation.converged).lower()).inc()
        self.evaluations.labels(explanation.model).observe(explanation.evaluations)
        self.error_estimate.labels(explanation.model).observe(explanation.error_estimate)

    def record_trust_signals(self, explanation: Explanation, traffic: Traffic.ValueType) -> None:
        has_reliance = explanation.trust.HasField("question_reliance")  # Not for a remote model.
        for signal in explanation.trust.DESCRIPTOR.fields_by_name:
            if signal == "question_reliance" and not has_reliance:
                continue
            histogram = self.trust.labels(explanation.model, get_traffic_label(traffic), signal)
            histogram.observe(float(getattr(explanation.trust, signal)))

    def record_support(self, explanation: Explanation, support: Support) -> None:
        """Count the answer, and log its request id if it is unsupported."""
        model, is_supported = explanation.model, support.is_supported
        probability = explanation.probability if explanation.HasField("probability") else None
        for histogram, value in (
            (self.source_relevance, support.source_relevance),
            (self.context_log_ratio, support.context_log_ratio),
            (self.answer_probability, probability),
        ):
            if value is not None:
                histogram.labels(model).observe(value)
        if is_supported is None:
            return
        # Both series start together, so that a rate over either is defined.
        self.answers.labels(model, "true").inc(is_supported)
        self.answers.labels(model, "false").inc(not is_supported)
        if not is_supported:
            request_id = get_request_context().request_id
            log.warning(
                "unsupported_answer", request_id=request_id, model=model, **support._asdict()
            )

    def record_attack(self, model: str, traffic: Traffic.ValueType, result: AttackResult) -> None:
        outcome = "broke" if result.broke else "held" if result.trials else "skipped"
        outcome = "unanswered" if result.no_verdict else outcome
        self.attacks.labels(model, get_traffic_label(traffic), result.name, outcome).inc()

    def record_attack_queries(self, model: str, query_count: int) -> None:
        self.attack_queries.labels(model).inc(query_count)
