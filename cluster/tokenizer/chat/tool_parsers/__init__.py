"""Tool parsers: each model family's tool-call format, as a streaming parser and as a grammar."""
