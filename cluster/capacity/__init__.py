"""Capacity planning: from a model, its traffic and latency targets to Helm values."""
