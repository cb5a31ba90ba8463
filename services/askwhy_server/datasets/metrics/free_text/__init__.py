"""The `contains` metric, which scores a free-text answer by whether it states the gold answer."""
