"""`crossfeed doctor`: whether a cluster's machines and links are fit to serve, before any model is loaded."""
