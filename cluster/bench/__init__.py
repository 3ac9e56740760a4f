"""Measures and checks a running server, ours or another: `crossfeed bench` and `crossfeed verify`."""
