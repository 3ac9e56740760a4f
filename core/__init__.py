"""The shared vocabulary and the pure decisions: no torch, Ray, gRPC or clock. Internal."""
