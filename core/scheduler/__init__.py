"""Continuous batching with chunked prefill, preemption and speculative decoding."""
