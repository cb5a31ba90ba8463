"""One server process: configuration, servicers, middleware, health checks and metrics."""
