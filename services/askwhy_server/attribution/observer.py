"""The explainer's instrumentation events, which keep it independent of Prometheus."""

from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Traffic
from askwhy_server.attribution.support import Support


class AttributionObserver:
    """Ignores every event. The server's `Metrics` overrides the methods."""

    def record_cache_lookup(self, result: str) -> None:
        """`result` is "hit", "miss", or "shared" if an identical request is in flight."""

    def record_cache_error(self) -> None:
        """Called when a Redis command fails or returns a corrupt value."""

    def record_integral(self, explanation: Explanation) -> None:
        """Called once for each computed explanation."""

    def record_trust_signals(self, explanation: Explanation, traffic: Traffic.ValueType) -> None:
        """Called for each returned explanation, including cached and shared ones."""

    def record_support(self, explanation: Explanation, support: Support) -> None:
        """Called for each watched explanation that attributes its context."""
