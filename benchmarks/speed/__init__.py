"""Compares askwhy with Captum: latency, throughput, error and memory."""
