"""The transport-independent `ModelClient` protocol, its implementations and its call policies."""
