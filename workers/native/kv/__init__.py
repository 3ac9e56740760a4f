"""Moves KV out of and into a replica: the prefill-to-decode handoff, a peer's prefix, and CPU offload."""
