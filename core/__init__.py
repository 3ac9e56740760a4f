"""The scheduler, the prefix cache, EPLB and the shared types: no torch, Ray, gRPC or clock. Internal."""
