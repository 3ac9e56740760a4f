"""The engine for the families in `crossfeed.models`."""
