"""The services' latency, overhead, fault tolerance and memory."""
