"""Crossfeed."""
