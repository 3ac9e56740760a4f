"""Replays request traces in simulated time, through the real routing policy, scheduler and autoscaler."""
