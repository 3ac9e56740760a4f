"""Moves KV pages from prefill to decode, over NIXL."""
