"""What runs on a rank: the Ray actor, the engine and the KV transfer. Internal."""
