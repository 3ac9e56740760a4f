"""Reads KV from another replica's memory, over NIXL."""
