"""Offline batches in the format of OpenAI's Batch API, sent over HTTP."""
